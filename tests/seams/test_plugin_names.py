"""What plugins build on keeps its name and its module."""

import dataclasses
from importlib import import_module

import pytest

from llm_engine.backends.buffers import Batch

PUBLIC = {
    "llm_engine.backends.buffers": "AttentionShape Batch LayerCache SlotState",
    "llm_engine.backends.contract": "Backend Download Graph Latent",
    "llm_engine.backends.drafting": "BEST_MATCH COIN_NOISE RESIDUAL_NOISE DraftOps",
    "llm_engine.backends.groups": "Group Peers",
    "llm_engine.backends.parameters": "Activation Adapters Matrix Norm Routing",
    "llm_engine.backends.quantized": "Coding Quantized",
    "llm_engine.backends.reference": "ReferenceBackend",
    "llm_engine.layers.attention": "Attention LatentAttention",
    "llm_engine.layers.basic": "AddNorm Embedding Linear scaled",
    "llm_engine.layers.decoder": "Block Decoder",
    "llm_engine.layers.mlp": "Mixture Mlp",
    "llm_engine.layers.rotary": "Rope rotary_table",
    "llm_engine.layers.spans": "spans",
    "llm_engine.models.base": "ImageEncoder Model ModelConfig Size",
    "llm_engine.models.llama": "Llama LlamaConfig",
    "llm_engine.models.weights": "Weights",
    "llm_proto.settings": "EngineSettings",
    "llm_text.images.layouts": "Cost Laid Layout Tile",
}


@pytest.mark.parametrize("module", PUBLIC)
def test_a_module_has_its_public_names(module):
    assert set(PUBLIC[module].split()) <= set(dir(import_module(module)))


def test_a_batch_has_the_fields_that_a_models_embed_reads():
    fields = {field.name for field in dataclasses.fields(Batch)}
    assert {"token_ids", "positions", "image_states", "image_rows", "angles"} <= fields
