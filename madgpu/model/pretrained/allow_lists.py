"""The files and classes that a pretrained model may name. The libraries get to see nothing else."""

from __future__ import annotations

import re

# A sentence-transformers model keeps each of its modules in a subfolder.
SUBFOLDER = re.compile(r"\w[\w-]{0,80}", re.ASCII)
FILE = re.compile(
    rf"({SUBFOLDER.pattern}/)?("
    r"(config|modules|config_sentence_transformers|sentence_[a-z-]{1,20}_config|preprocessor_config"
    r"|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json"
    r"|(vocab|merges)\.txt|(spiece|spm|sentencepiece|sentencepiece\.bpe|tokenizer)\.model"
    r"|model(-\d{1,6}-of-\d{1,6})?\.safetensors|model\.safetensors\.index\.json)",
    re.ASCII,
)

# The positions of these start after the padding token's, so they take two tokens fewer.
OFFSET_POSITIONS = {"camembert", "longformer", "mpnet", "roberta", "xlm-roberta", "xlm-roberta-xl"}
# These are values of `model_type` in config.json.
TEXT_ENCODERS = OFFSET_POSITIONS | {
    *("albert", "bert", "big_bird", "convbert", "deberta", "deberta-v2", "distilbert", "electra"),
    *("ernie", "eurobert", "megatron-bert", "mobilebert", "modernbert", "nomic_bert", "rembert"),
    "squeezebert",
}
# These were made to write text. They are taken only with a classifier's head or pooling settings.
TEXT_GENERATORS = {
    *("bart", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neo", "llama", "mbart", "mistral"),
    *("mt5", "qwen2", "qwen3", "t5"),
}
PICTURE_MODELS = {
    *("beit", "bit", "convnext", "convnextv2", "deit", "dinov2", "dinov2_with_registers"),
    *("dinov3_vit", "efficientnet", "mobilenet_v1", "mobilenet_v2", "mobilevit", "mobilevitv2"),
    *("regnet", "resnet", "swin", "swinv2", "vit"),
}

MODULE = re.compile(
    r"sentence_transformers\.(models|(base|sentence_transformer)\.modules)(\.[a-z_]+)?"
    r"\.(Transformer|Pooling|Normalize|Dense|LayerNorm|Dropout)"
)
ACTIVATION = re.compile(
    r"torch\.nn(\.modules\.(activation|linear))?\.(Identity|Tanh|Sigmoid|ReLU|GELU|SiLU)"
)
TOKENIZER = re.compile(
    r"TokenizersBackend|(Albert|Bart|Bert|BigBird|Camembert|ConvBert|Deberta|DebertaV2|DistilBert"
    r"|Electra|Gemma|GPT2|Llama|Longformer|MBart|MobileBert|MPNet|PreTrained|Qwen2|RemBert|Roberta"
    r"|SqueezeBert|T5|XLMRoberta)Tokenizer(Fast)?"
)
IMAGE_PROCESSOR = re.compile(
    r"(Beit|Bit|ConvNext|DeiT|DINOv3ViT|EfficientNet|MobileNetV[12]|MobileViT|ViT)"
    r"(ImageProcessor(Fast|Pil)?|FeatureExtractor)"
)
# For each key of a settings file that names a class, the names that it may have.
CLASS_KEYS = {
    "activation_fn": ACTIVATION,
    "activation_function": re.compile(rf"{ACTIVATION.pattern}|\w+"),
    "sbert_ce_default_activation_function": ACTIVATION,
    "tokenizer_class": TOKENIZER,
    "image_processor_type": IMAGE_PROCESSOR,
    "feature_extractor_type": IMAGE_PROCESSOR,
    "processor_class": re.compile(f"{TOKENIZER.pattern}|{IMAGE_PROCESSOR.pattern}"),
}
# Any other setting of a Transformer module would reach the library as a keyword argument.
TRANSFORMER_KEYS = {
    *("max_seq_length", "do_lower_case", "transformer_task", "modality_config"),
    *("module_output_name", "unpad_inputs"),
}
# Many models have such keys, with paths on their author's machine or a choice of kernels. They
# could make a library open another file or fetch code, and a model does not need them.
DROPPED_KEY = re.compile(
    r".*(_files?|_path|_dir|_implementation(_internal)?|kernels?_config|use_kernels|_kwargs)"
    r"|chat_template|custom_pipelines|init_inputs|merges|requirements|subfolder"
    r"|transformers_weights|trust_remote_code|vocab"
)
