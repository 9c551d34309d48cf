"""What a user is told when a model's tokenizer cannot be had."""

import pytest

import engine_builder as eb
from engine_builder.core.events import SILENT
from engine_builder.models.families.registry import FAMILIES
from engine_builder.pipelines.tokenizers import load_tokenizers


def test_offline_the_advice_is_a_tokenizer_and_not_a_swappable_build():
    with pytest.raises(eb.Error, match=r"(?s)Cannot get.*--tokenizer DIR.*Spec\(tokenizer=") as refusal:
        load_tokenizers(eb.Spec("sd15", swappable=True), FAMILIES["sd15"].published("sd15"), SILENT)
    assert "swappable" not in str(refusal.value)
