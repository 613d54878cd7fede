"""`python -m falchion.vllm.bench`: times real vLLM engines, with Falchion and without, on the same random weights."""
