"""How models mark reasoning and tool calls in their text: reading it, and grammars for it."""

from shunter.chat.markup.conventions import Conventions
from shunter.chat.markup.form import ReplyForm, ReplyParser
from shunter.chat.markup.grammar import Grammar
from shunter.chat.markup.parts import Kind, Part, merged

__all__ = ["Conventions", "Grammar", "Kind", "Part", "ReplyForm", "ReplyParser", "merged"]
