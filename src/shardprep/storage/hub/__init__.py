"""A repo on the Hugging Face Hub. Imported only when a Hub id is used."""
