"""Tokenizes a conversation through a chat template, and finds the assistant's turns in it."""

import bisect
import copy
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import jinja2  # which torch brings
import numpy

from regkit import UserError
from regkit.components.datasets.metadata import NewRefusal, began_in_old_release
from regkit.components.hf.conversations import (
    Conversation,
    Messages,
    TrainOn,
    calls_in,
    with_arguments_as_text,
    with_key,
)
from regkit.components.hf.records import broken_character

_OTHER_TEMPLATE = "Set the dataset's chat_template to one that does."
_WITHOUT_TOOLS = " If the messages describe them, give the dataset ignore_keys: [tools]."
_SLOT = re.compile("\ue000([0-9]+)\ue001")
"""Matches what stands for a message's content in a layout. These are private-use characters."""
_TAG = re.compile("(_regkit[a-z]*[0-9]+tag)")
_RenderStart = Callable[[int, bool], str]
"""Renders the first n messages of a conversation, with or without the generation prompt."""


class Rendered(NamedTuple):
    talk: Conversation
    text: str
    render_start: _RenderStart
    answers: dict[int, tuple[int, int]]
    """Where `text` has the content of each message of the assistant, as far as that is known."""


def end_of_turn(tokenizer: Any, is_last: bool = True) -> int | None:
    """Return the special token that the tokenizer's chat template puts after an answer."""
    talk = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "(answer)"}]
    talk += [] if is_last else talk[:1]
    with suppress(jinja2.TemplateError, ValueError, TypeError):  # it has none, or wants more
        rest = tokenizer.apply_chat_template(talk, tokenize=False).rpartition("(answer)")[2]
        tokens = tokenizer.encode(rest, add_special_tokens=False)
        return next(filter(_special_tokens(tokenizer).__contains__, tokens), None)
    return None


def _special_tokens(tokenizer: Any) -> set[int]:
    return {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}


@functools.cache
def _has_generation_blocks(template: str) -> bool:
    return bool(re.search(r"\{%[-+]?\s*generation\b", template))


class ChatTemplate:
    def __init__(self, tokenizer: Any, options: dict[str, Any], train_on: TrainOn) -> None:
        self._tokenizer, self._options, self._train_on = tokenizer, options, train_on
        self._special = _special_tokens(tokenizer)
        self._layouts: dict[tuple[tuple[str, ...], bool], str] = {}
        self.is_old_run = began_in_old_release()  # whose tokens and masks have to stay

    @functools.cached_property
    def _end_of_earlier_turn(self) -> int | None:
        return end_of_turn(self._tokenizer, is_last=False)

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

    def _layout_filler(self, talk: Conversation) -> _RenderStart:
        roles, contents = zip(*((m["role"], m["content"]) for m in talk.messages), strict=True)
        return lambda count, ask: self._layout(roles[:count], ask).format(*contents)

    def _is_laid_out(self, talk: Conversation, text: str) -> bool:
        """Return whether `text` is just its layout filled in, which saves running the template."""
        is_plain = not (talk.tools or talk.options or talk.unknown_keys)
        with suppress(UserError, ValueError, TypeError):  # the template wants more than contents
            return is_plain and self._layout_filler(talk)(len(talk.messages), False) == text
        return False

    def _find_answers(
        self, talk: Conversation, text: str, is_laid_out: bool
    ) -> dict[int, tuple[int, int]]:
        """Return the character range of each answer, found by rendering with tags in the texts.

        Refuse the row if the template drops a tagged text.
        """
        tagged, problems = _tagged(talk)
        try:
            if is_laid_out and all(len(each) == 2 for each in talk.messages):
                written = self._layout_filler(tagged)(len(talk.messages), False)
            else:
                written = self._render(tagged, tagged.messages)
        except (UserError, ValueError, TypeError):  # it has read a text, and cannot take the tag
            return {}
        pieces = _TAG.split(written)
        places = dict(zip(pieces[1::2], itertools.accumulate(map(len, pieces[::2])), strict=False))
        for tag, problem in problems.items():
            if tag not in places:
                raise NewRefusal(f"the chat template does not {problem}")
        if self.is_old_run or "".join(pieces[::2]) != text:
            return {}
        tags = {at: _tags_around(at) for at in talk.turns()}
        return {
            at: (places[a], places[b]) for at, (a, b) in tags.items() if {a, b} <= places.keys()
        }

    def fit_arguments(self, talk: Conversation) -> Conversation:
        """Give calls their arguments as JSON text, if the template cannot write a mapping."""
        arguments = [call.get("arguments") for each in talk.messages for call in calls_in(each)]
        if not arguments:
            return talk

        def count_python_forms(messages: Messages) -> float:
            try:
                text = self._render(talk, messages)
            except (UserError, TypeError):
                return float("inf")
            return (
                0 if self.is_old_run else sum(text.count(str(each)) for each in arguments if each)
            )

        if count := count_python_forms(talk.messages):
            as_text = with_arguments_as_text(talk.messages)
            if count_python_forms(as_text) < count:
                return talk._replace(messages=as_text)
        return talk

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
        """Render the prompt for the assistant's next turn, or for its last one again."""
        asked = talk.messages[:-1] if talk.messages[-1]["role"] == "assistant" else talk.messages
        return self._whole_text(talk, asked, add_generation_prompt=True)

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def render(self, talk: Conversation, is_strict: bool) -> Rendered:
        text = self._whole_text(talk, talk.messages)
        is_laid_out = self._is_laid_out(talk, text)
        answers = self._find_answers(talk, text, is_laid_out) if is_strict else {}
        if not talk.learned_turns(self._train_on) and self._train_on != "all":
            raise UserError("no turn of the assistant is there to learn. Remove the line.")
        by_template = functools.partial(self._render_start, talk)
        return Rendered(
            talk, text, self._layout_filler(talk) if is_laid_out else by_template, answers
        )

    def encode_all(self, rendered: Sequence[Rendered]) -> list[Any]:
        """Return each text's `tokenizers.Encoding`, or None where generation blocks apply."""
        if not self._tokenizer.is_fast:
            raise UserError("To find the turns, `chat` needs a tokenizer with a tokenizer.json.")
        unmarked = {
            at: r.text for at, r in enumerate(rendered) if not self._uses_generation_blocks(r.talk)
        }
        encoded = self._tokenizer(
            list(unmarked.values()) or "", add_special_tokens=False, verbose=False
        )
        by_place = dict(zip(unmarked, encoded.encodings, strict=False))
        return list(map(by_place.get, range(len(rendered))))

    def _uses_generation_blocks(self, talk: Conversation) -> bool:
        """Return whether the template's `{% generation %}` blocks decide what is learned."""
        if self._train_on == "all" or not _has_generation_blocks(
            self._tokenizer.get_chat_template(None, talk.tools)
        ):
            return False
        return not self.is_old_run or talk.learned_turns(self._train_on) == talk.turns()

    def tokenize(self, rendered: Rendered, encoding: Any) -> tuple[Any, Any]:
        """Return the tokens, and a mask of those in the loss."""
        messages, learned = rendered.talk.messages, rendered.talk.learned_turns(self._train_on)
        if encoding is None:
            tokens, is_learned = self._mask_from_blocks(rendered, learned)
        else:
            tokens, is_learned = self._mask_from_turns(rendered, learned, encoding)
        for last in numpy.flatnonzero(is_learned[:-1] & ~is_learned[1:]):
            # Some templates leave the token that ends the turn outside their generation blocks.
            if (
                tokens[last + 1] in self._special
                and self._length_to_end_token(tokens[: last + 1]) is None
            ):
                is_learned[last + 1] = True
        end = self._tokenizer.eos_token_id
        if (
            len(messages) - 1 in learned
            and self._length_to_end_token(tokens) is None
            and end is not None
        ):
            return [*tokens, end], numpy.append(is_learned, True)  # or it would never stop
        return tokens, is_learned

    def _mask_from_blocks(self, rendered: Rendered, learned: list[int]) -> tuple[Any, Any]:
        talk, render = rendered.talk, rendered.render_start
        marked = self._render(
            talk, talk.messages, tokenize=True, return_dict=True, return_assistant_tokens_mask=True
        )
        tokens, is_learned = marked["input_ids"], numpy.array(marked["assistant_masks"], bool)
        ends = [end for _, end in marked.encodings[0].offsets]
        if learned != talk.turns():
            is_learned &= numpy.isin(self._turn_of_each_token(rendered, ends, is_learned), learned)
        for at in learned:
            if (
                at in rendered.answers
                and not is_learned[_within(ends, *rendered.answers[at])][-1:].all()
            ):
                raise NewRefusal(
                    f"the chat template's {{% generation %}} marks leave out the text of message "
                    f"{at + 1}, so it would not be learned. Put it inside them, or remove them."
                )
        # Some generation blocks include the generation prompt, which a prediction has to be given.
        # SmolLM3's do, for example.
        for at in () if self.is_old_run else filter(None, learned):
            with suppress(UserError, ValueError, TypeError):  # it takes only whole conversations
                start, is_placed = self._start_of_turn(rendered, at, tokens, ends)
                if is_placed and is_learned[bisect.bisect(ends, start) - 1]:
                    before = _length_contained(render(at, True), 0, render(at, False))
                    is_learned[bisect.bisect(ends, before) : bisect.bisect(ends, start)] = False
        return tokens, is_learned

    def _mask_from_turns(
        self, rendered: Rendered, learned: list[int], encoding: Any
    ) -> tuple[Any, Any]:
        tokens, ends = encoding.ids, [end for _, end in encoding.offsets]
        learns_all = self._train_on == "all"
        is_learned = numpy.full(len(tokens), learns_all)
        for at in set(rendered.talk.turns()) - set(learned) if learns_all else learned:
            is_learned[self._turn(rendered, at, tokens, ends)] = not learns_all
            if at in rendered.answers:  # Gemma 4 writes it apart, after the tools' responses
                answer = _within(ends, *rendered.answers[at])
                if learns_all in is_learned[answer][-1:]:
                    is_learned[answer] = not learns_all
        return tokens, is_learned

    def _turn_of_each_token(self, rendered: Rendered, ends: list[int], is_marked: Any) -> Any:
        """Return the number of the assistant's message that each marked token belongs to."""
        turns = rendered.talk.turns()
        before = [rendered.render_start(at, False) for at in turns[1:]]
        if all(map(rendered.text.startswith, before)):
            starts = [bisect.bisect(ends, len(each)) for each in before]
        else:  # the template rewrites earlier text, so only the blocks can tell the turns apart
            starts = numpy.flatnonzero(numpy.diff(is_marked * 1, prepend=0) > 0)[1:].tolist()
        if len(starts) != len(before):
            raise UserError(
                "the chat template rewrites earlier text as messages follow, so it is not clear "
                "which turns its marks belong to. Give each turn one {% generation %} block."
            )
        return numpy.take(turns, numpy.searchsorted(starts, range(len(is_marked)), "right"))

    def _start_of_turn(
        self, rendered: Rendered, at: int, tokens: list[int], ends: list[int]
    ) -> tuple[int, bool]:
        """Return where the generation prompt ends in the text, and whether that is certain."""
        prompt = rendered.render_start(at, True)
        if rendered.text.startswith(prompt):
            return len(prompt), True
        # The prompt may go on with a "<think>" that the stored turn lacks.
        pairs = zip(self._encode(prompt), tokens, strict=False)
        shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        start = ends[shared - 1] if shared else 0
        return start, start >= len(rendered.render_start(at, False))

    def _turn(self, rendered: Rendered, at: int, tokens: list[int], ends: list[int]) -> slice:
        """Return a turn's tokens, from the end of the generation prompt to the token that ends it.

        A template may write a turn differently while it is the last: "<think></think>Hi<eos>" in
        place of "Hi<end>". So the turn is as much of the text, from its start, as that form
        contains, and the token that ends an earlier turn.
        """
        if at == 0:
            raise UserError("the assistant speaks first. Put a system message in front.")
        text, (start, is_placed) = rendered.text, self._start_of_turn(rendered, at, tokens, ends)
        as_last = rendered.render_start(at + 1, False)[start:]
        length = _length_contained(text, start, as_last)
        is_whole = length == len(as_last)
        first, stop = (bisect.bisect(ends, place) for place in (start, start + length))
        closed = self._length_to_end_token(tokens[first:stop])
        if not is_whole and (closed is None or not self.is_old_run):
            if closed is None:  # the "<|" of that form's end may have matched the next turn's
                length = _length_contained(text, start, self._without_end(as_last))
                stop = bisect.bisect(ends, start + length)
            stop += tokens[stop : stop + 1] == [self._end_of_earlier_turn]
            closed = self._length_to_end_token(tokens[first:stop])
        if not is_placed or (closed is None and not is_whole):
            raise UserError(
                f"the chat template rewrites earlier text as messages follow, so the place of "
                f"message {at + 1} is not clear. Use a template with {{% generation %}} marks."
            )
        return slice(first, stop if closed is None else first + closed)

    def _without_end(self, text: str) -> str:
        tokens = self._encode(text)
        count = self._length_to_end_token(tokens)
        return text.rpartition(self._tokenizer.decode(tokens[count - 1]))[0] if count else text

    def _length_to_end_token(self, tokens: list[int]) -> int | None:
        """Count the tokens up to a special one that only white space follows, or return None."""
        for count in range(len(tokens), 0, -1):
            if tokens[count - 1] in self._special:
                return count
            if self._tokenizer.decode(tokens[count - 1 : count]).strip():
                break
        return None


def _length_contained(text: str, start: int, other: str) -> int:
    """Return how much of `text`, from `start` on, occurs in `other`."""
    if text.startswith(other, start):
        return len(other)
    lengths = range(1, min(len(other), len(text) - start) + 1)
    return bisect.bisect(lengths, False, key=lambda n: text[start : start + n] not in other)


def _within(ends: list[int], start: int, stop: int) -> slice:
    """Return the tokens that have some of the characters from `start` to `stop`."""
    return slice(bisect.bisect(ends, start), bisect.bisect_left(ends, stop) + 1)


def _tags_around(at: int) -> tuple[str, str]:
    return f"_regkitstart{at}tag", f"_regkitstop{at}tag"


def _tagged(talk: Conversation) -> tuple[Conversation, dict[str, str]]:
    """Return a copy with tags in its texts, and what it means if a tag is not written."""
    problems: dict[str, str] = {}

    def tagged(
        text: str, problem: str, around: tuple[str, str] | None = None, fix: str = ""
    ) -> str:
        if not text.replace("<think>", "").strip():
            return text
        start, stop = around or ("", f"_regkit{len(problems)}tag")
        problems[stop] = f"{problem}. {_OTHER_TEMPLATE}{fix}"
        bare = text.strip()  # so that a template can still trim the text
        return text.replace(bare, start + bare + stop, 1)

    messages = [copy.deepcopy(m) if "tool_calls" in m else dict(m) for m in talk.messages]
    for at, message in enumerate(messages):
        for call in calls_in(message):
            call["name"] = tagged(str(call["name"]), "write tool calls")
        thought, end, answer = message["content"].rpartition("</think>")
        if message is messages[-1]:  # a template drops the thoughts of earlier turns on purpose
            if own := message.get("reasoning_content"):
                message["reasoning_content"] = tagged(own, "write the reasoning")
            else:
                thought = tagged(thought, "write the reasoning")
        around = _tags_around(at) if message["role"] == "assistant" else None
        answer = tagged(answer, f"write the {message['role']}'s turn", around)
        message["content"] = thought + end + answer
    tools = copy.deepcopy(talk.tools)
    for tool in (each.get("function", each) for each in tools or ()):
        tool["name"] = tagged(tool["name"], "list the tools", fix=_WITHOUT_TOOLS)
    return talk._replace(messages=messages, tools=tools), problems
