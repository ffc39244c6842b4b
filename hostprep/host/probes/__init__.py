"""The only code that asks the live machine anything but the text of a file."""
