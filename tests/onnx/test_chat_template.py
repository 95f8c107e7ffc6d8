"""The runtime renders chat templates as Transformers does."""

import pytest
from jinja2 import TemplateError
from jinja2.sandbox import SecurityError
from transformers.utils.chat_template_utils import render_jinja_template

from relit_hf.onnx.runtime.chat_template import compile_chat_template

TEMPLATE = """{{ bos_token }}{{ strftime_now("%Y") | length }}
{% set state = namespace(count=0) %}
{% for message in messages %}
    {% if message.role == "system" %}{% continue %}{% endif %}
    {% set state.count = state.count + 1 %}
    {% generation %}{{ message | tojson(indent=1) }}{% endgeneration %}
{% endfor %}
{{ state.count }}"""
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "<b>Café</b> & 'tea'?"}]


def test_template_renders_as_in_transformers():
    (expected,), _ = render_jinja_template([MESSAGES], chat_template=TEMPLATE, bos_token="<s>")
    assert compile_chat_template(TEMPLATE).render(messages=MESSAGES, bos_token="<s>") == expected


def test_template_can_reject_messages():
    with pytest.raises(TemplateError, match="Roles must alternate"):
        compile_chat_template("{{ raise_exception('Roles must alternate') }}").render()


def test_template_cannot_modify_messages():
    with pytest.raises(SecurityError):
        compile_chat_template("{{ messages.pop() }}").render(messages=MESSAGES)
