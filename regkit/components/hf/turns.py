"""Tokenizes a conversation through a chat template, and finds the assistant's turns in it."""

import bisect
import json
import os
import re
from typing import Any, Literal

import jinja2  # which torch brings
import numpy

from regkit import UserError, suggest

TrainOn = Literal["assistant", "last", "all"]
Messages = list[dict[str, Any]]
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_OTHER_TEMPLATE = "Set the dataset's template to one that does."


def messages_in(record: dict[str, Any], field: str) -> Messages:
    """In transformers' form. OpenAI's has lists of parts, null content and arguments as JSON."""
    found = record.get(field)
    if not found or not isinstance(found, list) or not all(isinstance(m, dict) for m in found):
        raise UserError(f"there is no list of messages in '{field}'. {suggest(field, record)}")
    for message in found:
        if (role := message.get("role")) not in _ROLES:
            raise UserError(f"a message has the role {role!r}. Use one of {', '.join(_ROLES)}.")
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


class ChatTemplate:
    def __init__(self, tokenizer: Any, options: dict[str, Any]) -> None:
        self._tokenizer, self._options = tokenizer, options
        added = tokenizer.added_tokens_decoder.items()
        self._special = {number for number, token in added if token.special}

    def _render(self, messages: Messages, tools: Any, **more: Any) -> Any:
        options = {"tokenize": False, "tools": tools} | self._options | more
        try:
            return self._tokenizer.apply_chat_template(messages, **options)
        except jinja2.TemplateError as error:
            raise UserError(f"the chat template refuses it: {error}") from None

    def prompt(self, messages: Messages, tools: Any) -> list[int]:
        """For the assistant's next turn, or for its last one again."""
        asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        text = self._render(asked, tools, add_generation_prompt=True)
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def tokenize(self, messages: Messages, tools: Any, train_on: TrainOn) -> tuple[Any, Any]:
        """The tokens, and which of them are learned."""
        text = self._render(messages, tools)
        _check_nothing_is_left_out(messages, tools, text)
        encoded = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        tokens, is_learned = encoded["input_ids"], numpy.zeros(len(encoded["input_ids"]), bool)
        if train_on == "all":
            return tokens, ~is_learned
        turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        learned = [at for at in turns[-(train_on == "last") :] if messages[at].get("weight", 1)]
        if not learned:
            raise UserError("no turn of the assistant is there to learn. Remove the line.")
        template = self._tokenizer.get_chat_template(tools=tools)
        if learned == turns and re.search(r"\{%[-+]?\s*generation\b", template):
            marked = self._render(
                messages, tools, tokenize=True, return_dict=True, return_assistant_tokens_mask=True
            )
            is_learned[:] = marked["assistant_masks"]
        else:
            ends = [end for _, end in encoded["offset_mapping"]]
            for at in learned:
                is_learned[self._turn(messages, tools, at, text, tokens, ends)] = True
        for last in numpy.flatnonzero(is_learned[:-1] & ~is_learned[1:]):
            # Some templates leave the token that ends the turn outside their marks.
            if tokens[last + 1] in self._special and self._closed(tokens[: last + 1]) is None:
                is_learned[last + 1] = True
        return tokens, is_learned

    def _turn(
        self, messages: Messages, tools: Any, at: int, text: str, tokens: list[int], ends: list[int]
    ) -> slice:
        """From the end of the generation prompt up to the token that ends the turn."""
        if at == 0:
            raise UserError("the assistant speaks first. Put a system message in front.")
        prompt = self._render(messages[:at], tools, add_generation_prompt=True)
        start = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071
        as_last = self._render(messages[: at + 1], tools)[start:]
        # A template may add to the last turn, as an empty thought or an end of the text.
        lengths = range(1, min(len(as_last), len(text) - start) + 1)
        length = bisect.bisect(lengths, False, key=lambda n: text[start : start + n] not in as_last)
        first, stop = (bisect.bisect(ends, place) for place in (start, start + length))
        closed = self._closed(tokens[first:stop])
        has_header = start >= len(self._render(messages[:at], tools)) or start == len(prompt)
        if not has_header or (closed is None and length < len(as_last)):
            raise UserError(
                f"the chat template writes message {at + 1} differently once others follow, so its "
                "place is not clear. Use a template with {% generation %} marks, or train_on=last."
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
        ending = re.findall(r"[A-Za-z0-9]+", message["content"][-200:])[-1:]
        if ending and ending[0] not in text:
            role = message["role"]
            raise UserError(
                f"the chat template does not write the {role}'s turn. {_OTHER_TEMPLATE}"
            )
    for tool in tools or ():
        if text.count(name := tool.get("function", tool)["name"]) <= _mentions(messages, name):
            raise UserError(f"the chat template does not list the tools. {_OTHER_TEMPLATE}")


def _mentions(messages: Messages, name: str) -> int:
    """In the messages' own text, but for thoughts, which a template may drop."""
    return sum(each["content"].rpartition("</think>")[2].count(name) for each in messages)
