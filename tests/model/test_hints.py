import pytest

from madgpu.common.errors import MadgpuError, suggestion
from madgpu.model.architecture.network import check_architecture
from madgpu.model.compile.params import parse_compile_params


def test_a_name_is_offered_only_when_it_is_near():
    assert suggestion("patiense", ["patience", "seed"]) == '; did you mean "patience"?'
    assert suggestion("verbose", ["patience", "seed"]) == "; choose from patience, seed"
    assert suggestion("Tokenizer", [f"BatchNormalization{n}" for n in range(20)]) == ""


@pytest.mark.parametrize(
    ("check", "given", "remedy"),
    [
        (check_architecture, [{"class_name": "TextVectorization"}], "tokenizes"),
        (check_architecture, [{"class_name": "MyOwnNormalizer"}], "lists what is accepted"),
        (parse_compile_params, "loss='dice'", "use a cross-entropy"),
        (parse_compile_params, "metrics=[MeanIoU(2)]", "use f1"),
        (parse_compile_params, "optimizer='muon'", "use AdamW"),
    ],
)
def test_what_is_unsupported_gets_a_remedy(check, given, remedy):
    with pytest.raises(MadgpuError, match=remedy) as caught:
        check(given)
    assert "did you mean" not in str(caught.value)
