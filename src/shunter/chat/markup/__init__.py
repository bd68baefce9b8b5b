"""How models mark reasoning and tool calls in their text: reading it, and grammars for it."""

from shunter.chat.markup.conventions import Conventions
from shunter.chat.markup.form import ReplyForm, ReplyParser
from shunter.chat.markup.fragments import Fragment, Kind, merged
from shunter.chat.markup.grammar import Grammar

__all__ = ["Conventions", "Fragment", "Grammar", "Kind", "ReplyForm", "ReplyParser", "merged"]
