"""What `Monitor` records, what it concludes and what it draws. None of this needs TensorFlow."""
