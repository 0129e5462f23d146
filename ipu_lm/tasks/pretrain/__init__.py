"""Pre-training BERT, ALBERT, RoBERTa, ERNIE and SKEP."""
