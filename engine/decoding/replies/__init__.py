"""Reads a reply's tokens as they come, and sets its thought, its answer and its tool calls apart."""

from ntbench.engine.decoding.replies.parts import Answer, Part, Thought, Tool, ToolCall, joined
from ntbench.engine.decoding.replies.scanner import until_stop

__all__ = ["Answer", "Part", "Thought", "Tool", "ToolCall", "joined", "until_stop"]
