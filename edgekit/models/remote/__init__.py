"""Models on the Hugging Face Hub and in W&B. Each client is imported only when it is needed."""
