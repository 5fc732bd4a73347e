"""A prefix in S3, Google Cloud Storage or Azure. Imported only when such a URL is used."""
