"""Real weights. Those that take too long for every run are left to `make test-large`."""

import json

import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from llm_engine import LLM, SamplingParams
from tests.families.checkpoints import asking
from tests.families.test_images import assert_equal_to_transformers
from tests.servers import Gateway

GRANITE, SMOLVLM = (
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
)
GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=0)


def drawn(shape, colour):
    image = Image.new("RGB", (400, 300), "white")
    corners = [(110, 240), (200, 60), (290, 240)] if shape == "polygon" else (110, 60, 290, 240)
    getattr(ImageDraw.Draw(image), shape)(corners, fill=colour)
    return image


def test_smolvlm_describes_a_drawn_picture():
    llm = LLM(SMOLVLM, mm_processor_kwargs={"do_image_splitting": False})
    for image, shape, colour in [
        (drawn("ellipse", "red"), "circle", "red"),
        (drawn("polygon", "blue"), "triang", "blue"),
    ]:
        questions = [asking(image, text) for text in ("Describe this image.", "What color is it?")]
        answers = llm.chat(questions, SamplingParams(temperature=0, max_tokens=24))
        assert shape in answers[0].outputs[0].text.lower()
        assert colour in answers[1].outputs[0].text.lower()


@pytest.mark.large
def test_smolvlm_against_transformers():
    image, size = drawn("ellipse", "red"), {"size": {"longest_edge": 1024}}
    llm = LLM(SMOLVLM, dtype="float32", mm_processor_kwargs=size)
    (result,) = llm.chat(asking(image, "Describe it."), GREEDY)
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, backend="pil", **size)
    content = [{"type": "image"}, {"type": "text", "text": "Describe it."}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    assert_equal_to_transformers(
        model, processor(text=text, images=image, return_tensors="pt"), result, 5e-3
    )


@pytest.mark.large
def test_granite_moe_against_transformers():
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Why is the sky blue?"},
    ]
    (result,) = LLM(GRANITE, dtype="float32").chat(messages, GREEDY)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    assert_equal_to_transformers(model, inputs, result, 5e-3)


@pytest.mark.large
def test_granite_moe_calls_a_tool_and_uses_its_result():
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {
        "name": "get_weather",
        "description": "The weather in a city now.",
        "parameters": schema,
    }
    messages = [{"role": "user", "content": "What is the weather in Paris now?"}]
    common = {
        "model": GRANITE,
        "tools": [{"type": "function", "function": function}],
        "temperature": 0,
    }
    with Gateway(GRANITE) as gateway:
        create = gateway.ready().client().chat.completions.create
        asked = create(messages=messages, max_tokens=80, **common).choices[0].message
        (call,) = asked.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == (
            "get_weather",
            {"city": "Paris"},
        )
        result = {
            "role": "tool",
            "tool_call_id": call.id,
            "content": '{"celsius": 17, "sky": "foggy"}',
        }
        answer = (
            create(messages=[*messages, asked, result], max_tokens=80, **common).choices[0].message
        )
    assert "17" in answer.content
