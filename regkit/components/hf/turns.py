"""Tokenizes a conversation through a chat template, and finds the assistant's turns in it."""

import bisect
import itertools
import json
import re
from contextlib import suppress
from typing import Any, Literal

import jinja2  # which torch brings
import numpy

from regkit import UserError, suggest

TrainOn = Literal["assistant", "last", "all"]
Messages = list[dict[str, Any]]
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_OTHER_TEMPLATE = "Set the dataset's chat_template to one that does."


def messages_in(record: dict[str, Any], field: str) -> Messages:
    """In transformers' form. OpenAI's has lists of parts, null content and arguments as JSON."""
    found = record.get(field)
    if not found or not isinstance(found, list) or not all(isinstance(m, dict) for m in found):
        raise UserError(f"there is no list of messages in '{field}'. {suggest(field, record)}")
    for message in found:
        if (role := message.get("role")) not in _ROLES:
            what = f"has the role {role!r}" if role else "has no 'role'"
            raise UserError(f"a message {what}. Give it content and a role: {', '.join(_ROLES)}.")
        if message.get("function_call") or record.get("functions"):
            raise UserError("chat templates know no function_call. Use tools and tool_calls.")
        if message.get("weight") not in (None, 0, 1):
            raise UserError(f"a message has the weight {message['weight']!r}. Use 0 or 1.")
        content = message.get("content")
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            texts = [part.get("text") for part in content]
            content = "".join(texts) if all(isinstance(text, str) for text in texts) else content
        message["content"] = "" if content is None and message.get("tool_calls") else content
        if not isinstance(message["content"], str):
            raise UserError(f"a message of the {role} has no text in 'content'.")
        for call in _calls(message):
            if isinstance(call.get("arguments"), str):
                call["arguments"] = json.loads(call["arguments"] or "{}")
    # A template asks whether a key is there, and a table's export has null for each absent one.
    return [{key: each for key, each in message.items() if each is not None} for message in found]


def _calls(message: dict[str, Any]) -> list[dict[str, Any]]:
    return [call.get("function", call) for call in message.get("tool_calls") or ()]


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


class ChatTemplate:
    def __init__(self, tokenizer: Any, options: dict[str, Any]) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._special = _special_tokens(tokenizer)

    def _render(self, messages: Messages, tools: Any, **more: Any) -> Any:
        options = {"tokenize": False, "tools": tools} | self._options | more
        try:
            return self._tokenizer.apply_chat_template(messages, **options)
        except jinja2.TemplateError as error:
            raise UserError(f"the chat template refuses it: {error}") from None

    def prompt(self, messages: Messages, tools: Any) -> list[int]:
        """For the assistant's next turn, or for its last one again."""
        asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        return self._encode(self._render(asked, tools, add_generation_prompt=True))

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def tokenize(self, messages: Messages, tools: Any, train_on: TrainOn) -> tuple[Any, Any]:
        """The tokens, and which of them are learned."""
        text = self._render(messages, tools)
        _check_nothing_is_left_out(messages, tools, text)
        encoded = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        tokens, ends = encoded["input_ids"], [end for _, end in encoded["offset_mapping"]]
        turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        chosen = turns[-1:] if train_on == "last" else turns
        learned = [at for at in chosen if messages[at].get("weight", 1)]
        if not learned and train_on != "all":
            raise UserError("no turn of the assistant is there to learn. Remove the line.")
        is_learned = numpy.full(len(tokens), train_on == "all")
        template = self._tokenizer.get_chat_template(tools=tools)
        if train_on == "all":
            for at in set(turns) - set(learned):
                is_learned[self._turn(messages, tools, at, text, tokens, ends)] = False
        elif learned == turns and re.search(r"\{%[-+]?\s*generation\b", template):
            marked = self._render(
                messages, tools, tokenize=True, return_dict=True, return_assistant_tokens_mask=True
            )
            is_learned[:] = marked["assistant_masks"]
        else:
            for at in learned:
                is_learned[self._turn(messages, tools, at, text, tokens, ends)] = True
        for last in numpy.flatnonzero(is_learned[:-1] & ~is_learned[1:]):
            # Some templates leave the token that ends the turn outside their marks.
            if tokens[last + 1] in self._special and self._closed(tokens[: last + 1]) is None:
                is_learned[last + 1] = True
        end = self._tokenizer.eos_token_id
        if len(messages) - 1 in learned and self._closed(tokens) is None and end is not None:
            return [*tokens, end], numpy.append(is_learned, True)  # or it would never stop
        return tokens, is_learned

    def _turn(
        self, messages: Messages, tools: Any, at: int, text: str, tokens: list[int], ends: list[int]
    ) -> slice:
        """From the end of the generation prompt up to the token that ends the turn.

        A template may write a turn differently while it is the last: "<think></think>Hi<end>" in
        place of "Hi<end>". So the turn is as much of `text`, from its start, as that form contains.
        """
        if at == 0:
            raise UserError("the assistant speaks first. Put a system message in front.")
        prompt = self._render(messages[:at], tools, add_generation_prompt=True)
        start, is_placed = len(prompt), text.startswith(prompt)
        if not is_placed:  # it may go on with a "<think>" that the stored turn lacks
            pairs = zip(self._encode(prompt), tokens, strict=False)
            shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
            start = ends[shared - 1] if shared else 0
            is_placed = start >= len(self._render(messages[:at], tools))
        as_last = self._render(messages[: at + 1], tools)[start:]
        lengths = range(1, min(len(as_last), len(text) - start) + 1)
        length = bisect.bisect(lengths, False, key=lambda n: text[start : start + n] not in as_last)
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
        for call in _calls(message):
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
