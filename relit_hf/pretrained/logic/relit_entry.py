from relit_hf import ReLITConfig, ReLITForCausalLM  # noqa: F401
