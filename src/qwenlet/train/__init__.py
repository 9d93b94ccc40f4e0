"""Fine-tuning and distillation, on transformers, peft and accelerate."""
