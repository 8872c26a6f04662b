"""Chat templates that are written to have the structure of today's model families, each with its special tokens."""

import re
from typing import NamedTuple

from tests.support import byte_tokenizer


class Family(NamedTuple):
    template: str
    stop: str  # the token that ends an answer in words
    call_stop: str | None  # the one that ends a tool call, if it has those


LAST_QUESTION = (
    "{% set ns = namespace(last=-1) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}{% endfor %}"
)
# This sets `thought` and `words` from a field or from inline tags.
SPLIT = (
    "{% set inline = '</think>' in m.content %}"
    "{% set thought = m.reasoning_content or (m.content.split('</think>')[0].split('<think>')[-1] if inline else '') %}"
    "{% set words = m.content.split('</think>')[-1].lstrip() %}"
)
CALL = "{{ c.function.name }}{{ c.function.arguments | tojson }}"
CALLS = "{% for c in m.tool_calls %}<tool_call>" + CALL + "</tool_call>{% endfor %}"
TOOLS = "{% for tool in tools or [] %}tool {{ tool.function.name }};{% endfor %}"
NO_THINKING = "enable_thinking is defined and not enable_thinking"


def chatml(shows_thought, opened):
    return (
        LAST_QUESTION + TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role != 'assistant' %}{{ m.content }}{% else %}" + SPLIT + "{% if loop.index0 > ns.last and "
        + shows_thought + " %}<think>\n{{ thought.strip() }}\n</think>\n\n{% endif %}{{ words }}" + CALLS
        + "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if " + NO_THINKING + " %}<think>\n\n</think>\n\n{% else %}" + opened + "{% endif %}{% endif %}"
    )  # fmt: skip


FAMILIES = {
    # Only turns after the last question keep their reasoning, and the last one gets an empty thought.
    "qwen3": Family(chatml("(loop.last or thought)", ""), "<|im_end|>", "<|im_end|>"),
    # The generation prompt opens the thought.
    "qwen3.5": Family(chatml("true", "<think>\n"), "<|im_end|>", "<|im_end|>"),
    # The system prompt joins the first question, and there are neither tools nor reasoning.
    "gemma3": Family(
        "<s>{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
        "{% for m in messages if m.role != 'system' %}"
        "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Roles must alternate') }}{% endif %}"
        "<start_of_turn>{{ 'user' if m.role == 'user' else 'model' }}\n{{ system if loop.first }}{{ m.content | trim }}"
        "<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}",
        "<end_of_turn>",
        None,
    ),
    # Results stand inside the model's turn, between its calls and its words. Unless thinking is on, the generation
    # prompt has an empty thought, which no finished turn has.
    "gemma4": Family(
        "<s>{{ '<|think|>' if enable_thinking }}" + LAST_QUESTION + TOOLS + "{% for m in messages %}"
        "{% set at = loop.index0 %}{% if m.role != 'tool' %}{% if not at or messages[at - 1].role != 'tool' %}"
        "<|turn>{{ m.role }}\n{% endif %}{% if m.reasoning and m.tool_calls and at > ns.last %}"
        "<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
        "{% for c in m.tool_calls %}<|tool_call>" + CALL + "<tool_call|>{% endfor %}"
        "{% set results = messages[at + 1 : at + 1 + m.tool_calls | length] %}"
        "{% for r in results %}<|tool_response>response:{{ r.content }}<tool_response|>{% endfor %}"
        "{{ m.content.split('<channel|>')[-1] | trim }}{% if m.tool_calls and not results %}<|tool_response>"
        "{% elif m.content or not results %}<turn|>\n{% endif %}{% endif %}{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>assistant\n"
        "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}{% endif %}",
        "<turn|>",
        "<|tool_response>",
    ),
    # Nothing ends a turn but the next speaker's marker.
    "glm": Family(
        "<s>" + LAST_QUESTION + TOOLS + "{% for m in messages %}{% if m.role == 'assistant' %}" + SPLIT
        + "<|assistant|>\n<think>{{ thought.strip() if loop.index0 > ns.last }}</think>{{ words }}" + CALLS
        + "{% elif m.role == 'tool' %}<|observation|>{{ m.content }}{% elif m.role == 'user' %}<|user|>{{ m.content }}"
        "{% else %}<|system|>{{ m.content }}{% endif %}{% endfor %}{% if add_generation_prompt %}<|assistant|>"
        "{% if " + NO_THINKING + " %}{{ '\n' }}<think></think>{% endif %}{% endif %}",
        "<|user|>",
        "<|observation|>",
    ),
    # Reasoning is a message of its own, which goes once an answer follows. The last answer has another end token.
    "gpt-oss": Family(
        "effort {{ reasoning_effort or 'medium' }};" + TOOLS + "{% for m in messages %}{% if m.role == 'assistant' %}"
        "{% set is_last = loop.last and not add_generation_prompt %}"
        "{% set answered = messages[loop.index :] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') %}"
        "{% if m.thinking and (is_last or (m.tool_calls and not answered | list)) %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}<|start|>assistant"
        "{% if m.tool_calls %}<|channel|>commentary<|message|>{{ m.content }}{% for c in m.tool_calls %}" + CALL
        + "{% endfor %}<|call|>{% else %}<|channel|>final<|message|>{{ m.content }}"
        "{{ '<|return|>' if is_last else '<|end|>' }}{% endif %}"
        "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content | tojson }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
        "<|return|>",
        "<|call|>",
    ),
    # The generation prompt opens a thought, which is cut from every finished turn. Arguments must be JSON text.
    "deepseek-r1": Family(
        "<s>" + TOOLS + "{% for m in messages %}{% if m.role == 'assistant' %}<|Assistant|>"
        "{{ m.content.split('</think>')[-1] }}{% for c in m.tool_calls %}"
        "{{ '<|call_begin|>' + c.function.name + c.function.arguments + '<|call_end|>' }}{% endfor %}<eos>"
        "{% else %}<|User|>{{ m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|Assistant|><think>\n{% endif %}",
        "<eos>",
        "<eos>",
    ),
    # A call has an end token of its own, and any words beside it are dropped.
    "llama3": Family(
        "<s>" + TOOLS + "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
        "{% if m.tool_calls %}{% for c in m.tool_calls %}" + CALL + "{% endfor %}<|eom_id|>"
        "{% else %}{{ m.content | trim }}<|eot_id|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}",
        "<|eot_id|>",
        "<|eom_id|>",
    ),
    # The tools move to the last question, and the system prompt is written only if that is the last message.
    "mistral": Family(
        "<s>" + LAST_QUESTION + "{% for m in messages %}{% if m.role == 'user' %}{% if loop.index0 == ns.last %}"
        + TOOLS + "{% endif %}[INST]{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
        " {{ m.content }}[/INST]{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]"
        "{% elif m.role == 'assistant' %}{{ ' ' + m.content if m.content }}{% for c in m.tool_calls %}[TOOL_CALLS]"
        + CALL + "{% endfor %}<eos>{% endif %}{% endfor %}",
        "<eos>",
        "<eos>",
    ),
}  # fmt: skip


def tokenizer_for(template):
    """A byte tokenizer to which the template's tags are added."""
    tokenizer = byte_tokenizer(chat_template=template, bos_token="<s>")
    tags = r"<[|\uff5c][^\s<>{}'\"]+>|<\w+_of_\w+>|<\w+\|>|</?(?:s|think|tool_call)>|\[/?[A-Z_]+\]"
    tokenizer.add_tokens(sorted(set(re.findall(tags, template))))
    return tokenizer
