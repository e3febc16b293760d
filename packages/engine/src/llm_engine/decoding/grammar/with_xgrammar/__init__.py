"""EBNF and structural tags, which xgrammar compiles in processes that may crash or be killed."""
