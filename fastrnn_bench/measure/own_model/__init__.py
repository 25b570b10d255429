"""`benchmark_model`: times and checks a user's model before and after `convert`. It runs in the caller's process."""
