"""All that the blocking and asyncio front ends share, which is everything but how to wait."""
