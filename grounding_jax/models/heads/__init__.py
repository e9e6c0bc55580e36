"""Optional prediction heads on top of any model's logits. docs/shipped.md describes them."""
