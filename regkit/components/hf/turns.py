"""Tokenizes a conversation through a chat template, and finds the assistant's turns in it."""

import bisect
import functools
import itertools
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jinja2  # which torch brings
import numpy

from regkit import UserError
from regkit.components.datasets.notes import NewRefusal
from regkit.components.hf.conversations import Conversation, Messages, TrainOn, calls_in
from regkit.components.hf.records import broken_character

_OTHER_TEMPLATE = "Set the dataset's chat_template to one that does."
_SLOT = re.compile("\ue000([0-9]+)\ue001")
"""Matches what stands for a message's content in a layout. These are private-use characters."""
_RenderStart = Callable[[int, bool], str]
"""Renders so many of a conversation's messages, with or without the generation prompt."""


def end_of_turn(tokenizer: Any) -> int | None:
    """The special token that the tokenizer's chat template puts after an answer."""
    talk = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "(answer)"}]
    with suppress(jinja2.TemplateError, ValueError, TypeError):  # it has none, or wants more
        rest = tokenizer.apply_chat_template(talk, tokenize=False).rpartition("(answer)")[2]
        tokens = tokenizer.encode(rest, add_special_tokens=False)
        return next(filter(_special_tokens(tokenizer).__contains__, tokens), None)
    return None


def _special_tokens(tokenizer: Any) -> set[int]:
    return {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}


@functools.cache
def _has_marks(template: str) -> bool:
    return bool(re.search(r"\{%[-+]?\s*generation\b", template))


class ChatTemplate:
    def __init__(self, tokenizer: Any, options: dict[str, Any], train_on: TrainOn) -> None:
        self._tokenizer, self._options, self._train_on = tokenizer, options, train_on
        self._special = _special_tokens(tokenizer)
        self._layouts: dict[tuple[tuple[str, ...], bool], str] = {}

    def _render(self, talk: Conversation, messages: Messages, **more: Any) -> Any:
        options = {"tokenize": False, "tools": talk.tools} | self._options | talk.options | more
        try:
            return self._tokenizer.apply_chat_template(messages, **options)
        except jinja2.TemplateError as error:
            raise UserError(f"the chat template refuses it: {error}") from None

    def _whole_text(self, talk: Conversation, messages: Messages, **more: Any) -> str:
        text: str = self._render(talk, messages, **more)
        if problem := broken_character(text):
            raise UserError(problem)
        return text

    def _render_start(self, talk: Conversation, count: int, is_prompt: bool) -> str:
        more = {"add_generation_prompt": True} if is_prompt else {}
        return str(self._render(talk, talk.messages[:count], **more))

    def _layout(self, roles: tuple[str, ...], is_prompt: bool) -> str:
        """Return what the template puts around messages with these roles, as a format string."""
        if (roles, is_prompt) not in self._layouts:
            slots = [{"role": r, "content": f"\ue000{at}\ue001"} for at, r in enumerate(roles)]
            text = self._render_start(Conversation(slots, None, {}, []), len(roles), is_prompt)
            escaped = text.replace("{", "{{").replace("}", "}}")
            self._layouts[roles, is_prompt] = _SLOT.sub(r"{\1}", escaped)
        return self._layouts[roles, is_prompt]

    def _start_renderer(self, talk: Conversation, text: str) -> _RenderStart:
        """Avoid running the template twice a turn, if `text` is just its layout filled in."""
        roles, contents = zip(*((m["role"], m["content"]) for m in talk.messages), strict=True)
        is_plain = not (talk.tools or talk.options or talk.unknown_keys)
        with suppress(UserError, ValueError, TypeError):  # the template wants more than contents
            if is_plain and self._layout(roles, False).format(*contents) == text:
                return lambda count, ask: self._layout(roles[:count], ask).format(*contents)
        return functools.partial(self._render_start, talk)

    def check_keys_are_used(self, talk: Conversation) -> None:
        """Refuse a key that regkit does not read, if no value of it changes the template's text."""
        if unused := [key for key in talk.unknown_keys if not self._uses(talk, key)]:
            raise NewRefusal(
                f"a message has {' and '.join(map(repr, unused))}, which neither regkit nor the "
                "chat template reads. To leave a turn out of the loss, give it weight: 0. If "
                f"nothing depends on it, give the dataset ignore_keys: [{', '.join(unused)}]."
            )

    def _uses(self, talk: Conversation, key: str) -> bool:
        text = self._render(talk, talk.messages)
        without = [{k: v for k, v in message.items() if k != key} for message in talk.messages]
        others = ([m | {key: value} for m in without] for value in ("(other)", True, False))
        try:
            return any(self._render(talk, e) != text for e in itertools.chain([without], others))
        except (UserError, ValueError, TypeError):  # it has read the value, and cannot take it
            return True

    def prompt(self, talk: Conversation) -> str:
        """For the assistant's next turn, or for its last one again."""
        asked = talk.messages[:-1] if talk.messages[-1]["role"] == "assistant" else talk.messages
        return self._whole_text(talk, asked, add_generation_prompt=True)

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def text_of(self, talk: Conversation) -> str:
        text = self._whole_text(talk, talk.messages)
        _check_nothing_is_left_out(talk.messages, talk.tools, text)
        if not talk.learned_turns(self._train_on) and self._train_on != "all":
            raise UserError("no turn of the assistant is there to learn. Remove the line.")
        return text

    def encode_all(self, talks: Sequence[Conversation], texts: Sequence[str]) -> list[Any]:
        """Return the `tokenizers.Encoding` of each text, or None where the template has marks."""
        if not self._tokenizer.is_fast:
            raise UserError("To find the turns, `chat` needs a tokenizer with a tokenizer.json.")
        unmarked = {at: texts[at] for at, talk in enumerate(talks) if not self._is_marked(talk)}
        encoded = self._tokenizer(
            list(unmarked.values()) or "", add_special_tokens=False, verbose=False
        )
        by_place = dict(zip(unmarked, encoded.encodings, strict=False))
        return list(map(by_place.get, range(len(talks))))

    def _is_marked(self, talk: Conversation) -> bool:
        """Return whether `{% generation %}` marks in the template say what is learned."""
        if self._train_on == "all" or not _has_marks(
            self._tokenizer.get_chat_template(None, talk.tools)
        ):
            return False
        return talk.learned_turns(self._train_on) == talk.turns()

    def tokenize(self, talk: Conversation, text: str, encoding: Any) -> tuple[Any, Any]:
        """The tokens, and which of them are learned."""
        messages, learned = talk.messages, talk.learned_turns(self._train_on)
        if encoding is None:
            marked = self._render(
                talk, messages, tokenize=True, return_dict=True, return_assistant_tokens_mask=True
            )
            tokens, is_learned = marked["input_ids"], numpy.array(marked["assistant_masks"], bool)
        else:
            tokens, ends = encoding.ids, [end for _, end in encoding.offsets]
            learns_all, render = self._train_on == "all", self._start_renderer(talk, text)
            is_learned = numpy.full(len(tokens), learns_all)
            for at in set(talk.turns()) - set(learned) if learns_all else learned:
                is_learned[self._turn(render, at, text, tokens, ends)] = not learns_all
        for last in numpy.flatnonzero(is_learned[:-1] & ~is_learned[1:]):
            # Some templates leave the token that ends the turn outside their marks.
            if tokens[last + 1] in self._special and self._closed(tokens[: last + 1]) is None:
                is_learned[last + 1] = True
        end = self._tokenizer.eos_token_id
        if len(messages) - 1 in learned and self._closed(tokens) is None and end is not None:
            return [*tokens, end], numpy.append(is_learned, True)  # or it would never stop
        return tokens, is_learned

    def _turn(
        self, render: _RenderStart, at: int, text: str, tokens: list[int], ends: list[int]
    ) -> slice:
        """From the end of the generation prompt up to the token that ends the turn.

        A template may write a turn differently while it is the last: "<think></think>Hi<end>" in
        place of "Hi<end>". So the turn is as much of `text`, from its start, as that form contains.
        """
        if at == 0:
            raise UserError("the assistant speaks first. Put a system message in front.")
        prompt = render(at, True)
        start, is_placed = len(prompt), text.startswith(prompt)
        if not is_placed:  # it may go on with a "<think>" that the stored turn lacks
            pairs = zip(self._encode(prompt), tokens, strict=False)
            shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
            start = ends[shared - 1] if shared else 0
            is_placed = start >= len(render(at, False))
        as_last = render(at + 1, False)[start:]
        length = len(as_last)
        if not text.startswith(as_last, start):
            lengths = range(1, min(len(as_last), len(text) - start) + 1)
            length = bisect.bisect(
                lengths, False, key=lambda n: text[start : start + n] not in as_last
            )
        first, stop = (bisect.bisect(ends, place) for place in (start, start + length))
        closed = self._closed(tokens[first:stop])
        if not is_placed or (closed is None and length < len(as_last)):
            raise UserError(
                f"the chat template rewrites earlier text as messages follow, so the place of "
                f"message {at + 1} is not clear. Use a template with {{% generation %}} marks."
            )
        return slice(first, stop if closed is None else first + closed)

    def _closed(self, tokens: list[int]) -> int | None:
        """How many there are up to a special token that only white space follows."""
        for count in range(len(tokens), 0, -1):
            if tokens[count - 1] in self._special:
                return count
            if self._tokenizer.decode(tokens[count - 1 : count]).strip():
                break
        return None


def _check_nothing_is_left_out(messages: Messages, tools: Any, text: str) -> None:
    """A template that knows no tools drops them without a word."""
    for message in messages:
        for call in calls_in(message):
            if text.count(str(call["name"])) <= _mentions(messages, call["name"]):
                raise UserError(f"the chat template does not write tool calls. {_OTHER_TEMPLATE}")
        if not _is_written(message["content"].rpartition("</think>")[2], text):
            role = message["role"]
            raise UserError(
                f"the chat template does not write the {role}'s turn. {_OTHER_TEMPLATE}"
            )
    last = messages[-1]  # a template drops the thoughts of earlier turns on purpose
    thought = last.get("reasoning_content") or last["content"].rpartition("</think>")[0]
    if not _is_written(thought.replace("<think>", ""), text):
        raise UserError(f"the chat template does not write the reasoning. {_OTHER_TEMPLATE}")
    for tool in tools or ():
        if text.count(name := tool.get("function", tool)["name"]) <= _mentions(messages, name):
            raise UserError(f"the chat template does not list the tools. {_OTHER_TEMPLATE}")


def _is_written(content: str, text: str) -> bool:
    """By its last line, as a template may trim a message or quote it as JSON."""
    line = content.strip().rpartition("\n")[2].strip()
    return line in text or json.dumps(line, ensure_ascii=False)[1:-1] in text


def _mentions(messages: Messages, name: str) -> int:
    """In the messages' own text, but for thoughts, which a template may drop."""
    return sum(each["content"].rpartition("</think>")[2].count(name) for each in messages)
