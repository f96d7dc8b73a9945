"""Every private name of torch and wandb that we use. tests/test_architecture.py fails when one moves."""
