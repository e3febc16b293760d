"""What the fallback counts on in transformers, beyond its documented interface."""

import importlib

import pytest

from llm_engine.models.transformers_internals import masks_by_window


@pytest.mark.parametrize(("family", "slides"), [("Mistral", True), ("Llama", False)])
def test_a_family_that_slides_is_known_by_the_mask_that_it_imports(family, slides):
    code = importlib.import_module("transformers.models.{0}.modeling_{0}".format(family.lower()))
    assert masks_by_window(getattr(code, f"{family}Attention")) == slides
