"""These modules show a cell that uses torch.distributed as one rank sees it, with no other rank."""
