"""A MoDA language model for transformers. Importing this registers it with the Auto classes."""

try:
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "moda_dispatch.hf needs transformers: pip install 'transformers>=5.17,<6'"
    ) from error

from moda_dispatch.hf.convert import from_llama
from moda_dispatch.hf.model import MoDAConfig, MoDAForCausalLM, MoDAModel

AutoConfig.register(MoDAConfig.model_type, MoDAConfig)
AutoModel.register(MoDAConfig, MoDAModel)
AutoModelForCausalLM.register(MoDAConfig, MoDAForCausalLM)

__all__ = ["MoDAConfig", "MoDAForCausalLM", "MoDAModel", "from_llama"]
