"""The switch for thinking. Each family's template has its own variable for it."""

from typing import TYPE_CHECKING, Any, Literal

from ntbench.common.errors import InputError

if TYPE_CHECKING:
    from ntbench.engine.decoding.chat import ChatFormat

Thinking = Literal["on", "off", "low", "medium", "high"]


def thinking_variables(chat_format: "ChatFormat", setting: str) -> dict[str, Any]:
    """Refuses a setting that the template would ignore."""

    def changes_the_prompt(*settings: str) -> bool:
        hello = [{"role": "user", "content": "Hello"}]
        first, second = (chat_format.prompt(hello, variables=_variables(one)) for one in settings)
        return first != second

    switch, effort = changes_the_prompt("on", "off"), changes_the_prompt("low", "high")
    if not switch and not effort:
        raise InputError(
            "The chat template has no switch for thinking.", "Do without it, or give another --chat-template."
        )
    if (setting == "off" and not switch) or (setting not in ("on", "off") and not effort):
        choices = "on or off" if switch else "low, medium or high"
        raise InputError(f"This model's thinking cannot be {setting}.", f"Choose {choices}.")
    return _variables(setting)


def _variables(setting: str) -> dict[str, Any]:
    """As Qwen3, Granite and gpt-oss name them."""
    variables = dict.fromkeys(("enable_thinking", "thinking"), setting != "off")
    return variables if setting in ("on", "off") else {**variables, "reasoning_effort": setting}
