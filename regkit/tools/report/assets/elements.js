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
  for (const name of ["card", "text", "faint", "line", "idle"]) theme[name] = read(name);
}

// Past the palette, hues are a golden angle apart, which keeps neighbours unlike.
function colour({ slot }) {
  if (slot == null) return theme.idle;
  const lightness = (theme.isDark ? 78 : 30) + (theme.isDark ? -11 : 11) * (slot % 3);
  return theme.palette[slot] ?? `hsl(${((slot * 137.508) % 360).toFixed(1)}, 75%, ${lightness}%)`;
}

function nameOf(item) {
  const swatch = element("span", { className: "swatch", item });
  return element("span", {}, swatch, item.label);
}

// In place, so that a new theme or tick rebuilds nothing that the reader has opened or moved.
function paintSwatches() {
  for (const swatch of document.querySelectorAll(".swatch")) {
    swatch.style.background = colour(swatch.item);
  }
}

// Swept and changed keys come first. A setting has them in its name, and no config.
const settingsOf = (item) => [...item.config].map(([key, value]) => `${key}=${value}`);

const count = (number, noun) => `${showValue(number)} ${noun}${number === 1 ? "" : "s"}`;
const withSign = (text) => text.replaceAll(" +- ", " ± ");

// A setting's is a mean, with its standard deviation, and the count if not all runs have it.
function showResult(item, name) {
  const { std, n } = item.spread.get(name) ?? {};
  const spread = std == null ? "" : ` ± ${showValue(Number(std.toPrecision(3)))}`;
  const some = n < item.members?.length ? ` (${n} of ${item.members.length})` : "";
  return `${showValue(item.summary.get(name))}${spread}${some}`;
}

function showValue(value) {
  if (typeof value !== "number") return value ?? "–";
  if (Number.isInteger(value) && Math.abs(value) < 1e12) return value.toLocaleString("en");
  const size = Math.abs(value);
  return size < 1e-3 || size >= 1e6 ? value.toExponential(3) : String(Number(value.toPrecision(5)));
}
