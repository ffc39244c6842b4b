import pytest

from ntbench.engine.models import open_model
from tests.models import tiny_model

TEMPLATE = {"tokenizer.chat_template": "{% for message in messages %}{{ message.content }}\n{% endfor %}"}


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    """It never gives a stop token, and takes minutes to fill its context."""
    return open_model(
        tiny_model(tmp_path_factory.mktemp("chat") / "a.gguf", metadata=TEMPLATE, context=65536)
    )
