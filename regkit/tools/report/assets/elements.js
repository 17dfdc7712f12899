// Builds elements. Strings become text nodes, so users' text is never parsed as HTML.

const find = (selector) => document.querySelector(selector);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const note = (text) => element("span", { className: "note" }, text);
const card = (...children) => element("div", { className: "card" }, ...children);

let theme;

function setTheme(isDark) {
  document.documentElement.classList.toggle("dark", isDark);
  const style = getComputedStyle(document.documentElement);
  const read = (name) => style.getPropertyValue(`--${name}`).trim();
  theme = { isDark, palette: read("palette").split(/\s+/) };
  for (const name of ["card", "text", "faint", "line"]) theme[name] = read(name);
}

const colour = (number) => theme.palette[number % theme.palette.length];

function nameOf(run) {
  const swatch = element("span", { className: "swatch" });
  swatch.style.background = colour(run.number);
  return element("span", {}, swatch, run.label);
}

const settingsOf = (run) => [...run.config].slice(0, 4).map(([key, value]) => `${key}=${value}`);

function showValue(value) {
  if (typeof value !== "number") return value ?? "–";
  if (Number.isInteger(value) && Math.abs(value) < 1e12) return value.toLocaleString("en");
  const size = Math.abs(value);
  return size < 1e-3 || size >= 1e6 ? value.toExponential(3) : String(Number(value.toPrecision(5)));
}
