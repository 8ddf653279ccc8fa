"""Chats in fine-tuning files: the assistant's answers are captions, and the prompts are not."""

import re
from collections.abc import Iterator
from typing import Any, TypeGuard

from raycap.data.image_names import is_image_name

Message = dict[str, Any]
_ASKING = {"user", "human", "prompter", "system", "developer"}
_ANSWERING = {"assistant", "gpt", "chatgpt", "model", "bot", "ai"}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts", "message")
_MARK = re.compile(r"<img>([^<]*)</img>|<\|?image(?:_\w+)?\|?>", re.IGNORECASE)
_SPEAKER = re.compile(r"(?:### ?)?\b(USER|User|HUMAN|Human|ASSISTANT|Assistant):")
# In a few languages, as the only alternative is to leave the later answers out.
_ASKS_FOR_CAPTION = re.compile(
    r"descri|caption|alt.?text|summar|beschreib|décri|描述|説明"
    r"|what(?:.s| is| do you see)(?: shown| depicted| happening)? in th\w+ (?:image|photo|pic)"
    r"|what (?:does )?th\w+ (?:image|photo|picture) shows?",
    re.IGNORECASE,
)
# A question about the whole picture, whose answer is a caption too.
_ASKS_OF_THE_WHOLE = re.compile(
    r"\W*(what(.s| is| are| can| do| does)?|can you tell me( about| what)?)"
    r"( (you|we|i|see|be|is|seen|shown|going|on|happening|in|here|this|that|it|the|of|about"
    r"|contents?|scene|image|photo|photograph|picture|depict|depicted|contain|shows?))*\W*",
    re.IGNORECASE,
)
_QUESTION_WORD = re.compile(r"(is|are|does|do|how many|what|which|where|who|why) ", re.IGNORECASE)
_INSTRUCTION = re.compile(
    r"(?:please |briefly |can you )*(?:describe|caption|write|generate|provide|give|summari[sz]e"
    r"|explain|tell me|say what)\b(?!:).{0,200}?\b(?:image|photo|picture|caption|description|this)"
    r"|caption(?: \w\w)?\W*$|<\w+>$|(?:user|human):",
    re.IGNORECASE,
)


def role_of(message: object) -> str | None:
    """`user`, `system` or `assistant`, or None if this is no message of a chat."""
    stated = (message.get(key) for key in _ROLE_KEYS) if isinstance(message, dict) else ()
    name = next((role.strip("<|> ").lower() for role in stated if isinstance(role, str)), None)
    if name in _ASKING:
        return "system" if name in ("system", "developer") else "user"
    return "assistant" if name in _ANSWERING else None


def is_chat(value: object) -> TypeGuard[list[Message]]:
    return isinstance(value, list) and any(map(role_of, value[:2]))


def from_text(text: str) -> list[Message]:
    """The messages of a chat that is written out as `USER: … ASSISTANT: …`, if it is one."""
    if not _SPEAKER.match(text):
        return []
    _, *parts = _SPEAKER.split(text)
    pairs = zip(parts[::2], parts[1::2], strict=True)
    messages = [{"role": role, "content": content} for role, content in pairs]
    return messages if len(messages) > 1 else []


def answers(chat: list[Message]) -> tuple[list[Message], int]:
    """The messages that are captions, and how many other answers there are.

    Those that follow a request for a description count. If there is none, the first answer does.
    """
    replies, descriptions = [], []
    prompt = ""
    for message in chat:
        role = role_of(message)
        if role == "assistant":
            replies.append(message)
            if _ASKS_FOR_CAPTION.search(prompt):
                descriptions.append(message)
        prompt = f"{prompt} {text_of(message)[:1000]}"[-2000:] if role == "user" else ""
    chosen = descriptions or replies[:1]
    return chosen, len(replies) - len(chosen)


def other_question(chat: list[Message]) -> str | None:
    """The chat's first question, if it asks neither for a description nor what the picture is."""
    prompts = [text_of(message) for message in chat if role_of(message) == "user"]
    if any(map(_ASKS_FOR_CAPTION.search, prompts)):
        return None
    first = prompts[0] if prompts else ""
    is_question = re.search("[?\uff1f]", first) or _QUESTION_WORD.match(first)
    return first if is_question and not _ASKS_OF_THE_WHOLE.fullmatch(first[:200]) else None


def text_of(message: Message) -> str:
    parts = (part.get("text") if isinstance(part, dict) else part for part in _parts(message))
    return without_marks(" ".join(part for part in parts if isinstance(part, str)))


def images_in(chat: list[Message]) -> list[str]:
    """The images that the prompts name, in separate parts or between <img> tags."""
    prompts = [message for message in chat if role_of(message) == "user"]
    texts = [text for message in prompts for text in _strings(message)]
    tagged = [name for text in texts for name in _MARK.findall(text) if name]
    return list(dict.fromkeys(tagged or filter(is_image_name, texts)))


def without_marks(text: str) -> str:
    return _MARK.sub("", text).strip()


def is_prompt(text: str) -> bool:
    """Whether it reads as a question or an instruction to a model."""
    bare = without_marks(text[:1000])
    return bare.endswith(("?", "\uff1f")) or bool(_INSTRUCTION.match(bare) or (text and not bare))


def _parts(message: Message) -> list[Any]:
    content: Any = next((x for x in map(message.get, _CONTENT_KEYS) if x is not None), [])
    return content if isinstance(content, list) else [content]


def _strings(value: object, depth: int = 5) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif depth and isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner, depth - 1)
