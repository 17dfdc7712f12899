"""Tokenizes a conversation through a chat template, and finds the assistant's turns in it."""

import bisect
import copy
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jinja2  # which torch brings
import numpy

from regkit import UserError
from regkit.components.datasets.notes import NewRefusal, began_in_old_release
from regkit.components.hf.conversations import Conversation, Messages, TrainOn, calls_in, with_key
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
        self.marks_need_all_turns = began_in_old_release()  # which otherwise ignored them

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

    def _is_laid_out(self, talk: Conversation, text: str) -> bool:
        """Return whether `text` is just its layout filled in, which saves running the template."""
        roles, contents = zip(*((m["role"], m["content"]) for m in talk.messages), strict=True)
        is_plain = not (talk.tools or talk.options or talk.unknown_keys)
        with suppress(UserError, ValueError, TypeError):  # the template wants more than contents
            return is_plain and self._layout(roles, False).format(*contents) == text
        return False

    def _start_renderer(self, talk: Conversation, text: str) -> _RenderStart:
        if not self._is_laid_out(talk, text):
            return functools.partial(self._render_start, talk)
        roles, contents = zip(*((m["role"], m["content"]) for m in talk.messages), strict=True)
        return lambda count, ask: self._layout(roles[:count], ask).format(*contents)

    def _check_nothing_is_left_out(self, talk: Conversation, text: str) -> None:
        """Add a tag to each text that the template has to write, and look for the tags."""
        if all(len(each) == 2 for each in talk.messages) and self._is_laid_out(talk, text):
            layout = self._layout(tuple(each["role"] for each in talk.messages), False)
            if all(f"{{{at}}}" in layout for at in range(len(talk.messages))):
                return
        tagged, problems = _tagged(talk)
        try:
            written = self._render(tagged, tagged.messages)
        except (UserError, ValueError, TypeError):  # it has read a text, and cannot take the tag
            return
        for tag, problem in problems.items():
            if tag not in written:
                raise NewRefusal(f"the chat template does not {problem}. {_OTHER_TEMPLATE}")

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
        others = (with_key(talk.messages, key, each) for each in (None, "(other)", True, False))
        try:
            return any(self._render(talk, each) != text for each in others)
        except (UserError, ValueError, TypeError):  # it has read the value, and cannot take it
            return True

    def prompt(self, talk: Conversation) -> str:
        """For the assistant's next turn, or for its last one again."""
        asked = talk.messages[:-1] if talk.messages[-1]["role"] == "assistant" else talk.messages
        return self._whole_text(talk, asked, add_generation_prompt=True)

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def text_of(self, talk: Conversation, is_strict: bool) -> str:
        text = self._whole_text(talk, talk.messages)
        if is_strict:
            self._check_nothing_is_left_out(talk, text)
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
        return not self.marks_need_all_turns or talk.learned_turns(self._train_on) == talk.turns()

    def tokenize(self, talk: Conversation, text: str, encoding: Any) -> tuple[Any, Any]:
        """The tokens, and which of them are learned."""
        messages, learned = talk.messages, talk.learned_turns(self._train_on)
        if encoding is None:
            marked = self._render(
                talk, messages, tokenize=True, return_dict=True, return_assistant_tokens_mask=True
            )
            tokens, is_learned = marked["input_ids"], numpy.array(marked["assistant_masks"], bool)
            if learned != talk.turns():
                is_learned &= numpy.isin(self._turn_of_each_token(talk, text, is_learned), learned)
        else:
            tokens, ends = encoding.ids, [end for _, end in encoding.offsets]
            learns_all = self._train_on == "all"
            render = self._start_renderer(talk, text)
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

    def _turn_of_each_token(self, talk: Conversation, text: str, is_marked: Any) -> Any:
        """Return the number of the assistant's message that each marked token belongs to."""
        turns = talk.turns()
        before = [self._render_start(talk, at, False) for at in turns[1:]]
        if all(map(text.startswith, before)):
            encoding = self._tokenizer(text, add_special_tokens=False, verbose=False).encodings[0]
            ends = [end for _, end in encoding.offsets]
            starts = [bisect.bisect(ends, len(each)) for each in before]
        else:  # the template rewrites earlier text, so only the marks can tell the turns apart
            starts = numpy.flatnonzero(numpy.diff(is_marked * 1, prepend=0) > 0)[1:].tolist()
        if len(starts) != len(before):
            raise UserError(
                "the chat template rewrites earlier text as messages follow, so it is not clear "
                "which turns its marks belong to. Give each turn one {% generation %} block."
            )
        return numpy.take(turns, numpy.searchsorted(starts, range(len(is_marked)), "right"))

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


def _tagged(talk: Conversation) -> tuple[Conversation, dict[str, str]]:
    """Return a copy with tags in its texts, and what it means if a tag is not written."""
    problems: dict[str, str] = {}

    def tagged(text: str, problem: str) -> str:
        if not text.replace("<think>", "").strip():
            return text
        problems[tag := f"_regkit{len(problems)}tag"] = problem
        return text + tag

    messages = [copy.deepcopy(m) if "tool_calls" in m else dict(m) for m in talk.messages]
    for message in messages:
        for call in calls_in(message):
            call["name"] = tagged(str(call["name"]), "write tool calls")
        thought, end, answer = message["content"].rpartition("</think>")
        if message is messages[-1]:  # a template drops the thoughts of earlier turns on purpose
            if own := message.get("reasoning_content"):
                message["reasoning_content"] = tagged(own, "write the reasoning")
            else:
                thought = tagged(thought, "write the reasoning")
        message["content"] = thought + end + tagged(answer, f"write the {message['role']}'s turn")
    tools = copy.deepcopy(talk.tools)
    for tool in (each.get("function", each) for each in tools or ()):
        tool["name"] = tagged(tool["name"], "list the tools")
    return talk._replace(messages=messages, tools=tools), problems
