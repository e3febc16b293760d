"""Users' grammars and structural tags, which xgrammar compiles in processes that may crash."""
