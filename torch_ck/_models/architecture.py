"""The class and the config of Transformers that a checkpoint's `config.json` describes."""

import copy
import json
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from torch_ck._checkpoint.files import Checkpoint

_SETTINGS = ("quantization_config", "compression_config")
# Fields that a class need not know: older spellings, records, and those for training.
_INERT = (
    *("model_type", "auto_map", "torch_dtype", "transformers_version", "_name_or_path"),
    *("rope_theta", "rope_scaling", "head_dim", "qk_head_dim", "use_cache", "pretraining_tp"),
    *("aux_loss_alpha", "seq_aux", "ep_size", "num_nextn_predict_layers", *_SETTINGS),
)
# DeepSeek-V3's class takes these for granted.
_IMPLIED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def _suspects(fields: dict[str, Any], message: str) -> Iterator[str]:
    for name, value in fields.items():
        is_no_size = (
            type(value) is int and value < 1 and not name.endswith(("_id", "_idx", "_index"))
        )
        if isinstance(value, dict):
            yield from _suspects(value, message)
        elif is_no_size or (isinstance(value, str) and repr(value) in message):
            yield f"{name} is {value!r}"


def refusal(checkpoint: Checkpoint, error: Exception) -> ValueError:
    """Transformers fails in many ways on a bad config, and not always with the field's name."""
    cause = f"{' '.join(str(error).split()):.600}"
    suspects = [x for x in _suspects(checkpoint.config, cause) if x not in cause][:8]
    cause = cause if type(error) is ValueError else f"{type(error).__name__}: {cause}"
    return ValueError(
        "; ".join([f"{checkpoint.config_file} describes no model: {cause}", *suspects])
    )


def _named_class(fields: dict[str, Any]) -> Any:
    names = fields.get("architectures") or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"architectures is {names!r}; expected a list of names")
    found = getattr(transformers, names[0], None) if names and names[0] else None
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model else None


def _borrowed(fields: dict[str, Any], model_type: Any) -> dict[str, Any]:
    """Kimi-K2, for one, is DeepSeek-V3's class under a model_type of its own."""
    kind, names = fields.get("model_type"), fields.get("architectures")
    if model_type is None:
        raise ValueError(
            f"model_type is {kind!r} and architectures is {names}; expected one that Transformers "
            "has, since a checkpoint's own code is never run"
        )
    config_type = model_type.config_class
    known = {*config_type.__dataclass_fields__, *config_type.attribute_map, *dir(config_type)}
    for name, value in fields.items():
        if value and name not in known and name not in _INERT and _IMPLIED.get(name) != value:
            raise ValueError(
                f"model_type is {kind!r}, which Transformers does not have, and {name} is "
                f"{value!r}, which {model_type.__name__} would ignore"
            )
    message = f"Transformers has no model_type {kind!r}; loading it as {model_type.__name__}"
    warnings.warn(message, stacklevel=1)
    return {name: fields[name] for name in fields if name != "auto_map"} | {
        "model_type": config_type.model_type
    }


def architecture_of(checkpoint: Checkpoint, options: dict[str, Any]) -> tuple[Any, Any, Any]:
    """The class, the config without quantization settings, and the options that are no fields."""
    fields, model_type = checkpoint.config, _named_class(checkpoint.config)
    if "config" in options:
        config, rest = copy.deepcopy(options.pop("config")), options
    else:
        if str(fields.get("model_type")) not in transformers.CONFIG_MAPPING:
            fields = _borrowed(fields, model_type)
        # AutoConfig upgrades older configs, and reads only from a folder.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(fields), encoding="utf-8")
            config, rest = transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=False, return_unused_kwargs=True, **options
            )
    for part in filter(None, (config, getattr(config, "text_config", None))):
        for name in _SETTINGS:
            vars(part).pop(name, None)
    model_type = model_type or transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if model_type is None:
        raise ValueError(
            f"architectures is {config.architectures}; expected a class of Transformers"
        )
    return model_type, config, {name: rest[name] for name in rest if name in options}
