"""What can be done while torch, DeepSpeed and transformers are being imported."""
