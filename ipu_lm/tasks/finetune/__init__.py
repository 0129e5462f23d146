"""Fine-tuning a decoder or an encoder-decoder, with or without LoRA, and generating with it."""
