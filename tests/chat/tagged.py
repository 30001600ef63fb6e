"""A tokenizer with tags, and a template whose model opens its own thinking and writes its calls as JSON."""

import tokenizers

from tests.toys import write_tokenizer

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
JSON_TEMPLATE = """\
{% set asked = namespace(at=0) %}
{% for m in messages %}{% if m.role == "user" %}{% set asked.at = loop.index %}{% endif %}{% endfor %}
{% if tools %}{{ tools | tojson }}{% endif %}
{% for m in messages %}
<|im_start|>{{ m.role }}
{% if m.reasoning_content and loop.index > asked.at %}
<think>
{{ m.reasoning_content }}</think>
{% endif %}
{{ m.content }}{% for call in m.tool_calls %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}
{% endif %}
"""
# Like Llama 3.1's: one call a turn, as JSON without tags.
BARE_JSON_TEMPLATE = """\
{% if tools %}Answer with {"name": ..., "parameters": ...} to call one of {{ tools | tojson }}{% endif %}
{% for m in messages %}
<|im_start|>{{ m.role }}
{% if m.tool_calls is defined %}
{% if m.tool_calls | length > 1 %}{{ raise_exception("Only one call at once.") }}{% endif %}
{% set f = m.tool_calls[0].function %}
{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}{% else %}{{ m.content }}{% endif %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}
"""
EFFORT_CHECK = """\
{% if reasoning_effort is defined %}
{% if reasoning_effort not in ("low", "medium", "xhigh") %}{{ raise_exception("Unknown effort.") }}{% endif %}
Effort: {{ reasoning_effort }}
{% endif %}
"""


def write_tagged(folder, template=JSON_TEMPLATE):
    write_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(TAGS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    return folder
