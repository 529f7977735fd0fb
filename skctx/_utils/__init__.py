"""General helpers. They import no other part of skctx."""
