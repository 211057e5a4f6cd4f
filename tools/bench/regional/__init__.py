"""regional-inductor beside eager, whole-model compiling and the other ways to compile regions."""

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
