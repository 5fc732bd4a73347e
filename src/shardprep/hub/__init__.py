"""The Hugging Face Hub, both ways. Imported only when a Hub id is used."""
