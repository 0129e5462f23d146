"""Pre-training BERT, ALBERT, RoBERTa, ERNIE, SKEP, GPT-2 and Llama."""
