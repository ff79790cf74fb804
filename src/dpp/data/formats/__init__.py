"""One reader per label format. Each returns `LabelRecord`s, which `dpp.data.assembly` combines."""
