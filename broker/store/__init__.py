"""The message store: journal, queue index and .rdq files. docs/storage.rst describes the whole."""
