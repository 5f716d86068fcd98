"""`tailwise.distill`: a training run whose inputs carry a teacher's logits."""
