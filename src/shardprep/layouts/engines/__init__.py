"""The `sharded_state` folders of vLLM and SGLang. docs/engines.md describes them."""
