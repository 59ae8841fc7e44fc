"""Branches and synchronization."""

from tests.emulator.instructions.registry import register_instruction


@register_instruction(r"bra(?:\.uni)?")
def branch_to_label(block, label):
    block.jump(block.kernel.labels[label])


@register_instruction(r"ret", is_collective=True)
def exit_kernel(block):
    block.program_counter = None


@register_instruction(r"(?:bar|barrier)\.sync", is_collective=True)
def synchronize_block(block, barrier_id):
    block.shared_memory.clear_accesses()
    for group in block.async_groups["wgmma"]:  # A wgmma reads its operands until its wait.
        for access in group:
            block.shared_memory.record_reads(*access)


@register_instruction(r"bar\.warp\.sync|wgmma\.fence\.sync\.aligned")
@register_instruction(r"fence\.proxy\.async(?:\.shared::cta)?")
def ignore_fence(block, *operands):
    """In lockstep, a warp's threads are always ordered, as is a wgmma after earlier writes."""


@register_instruction(r"(cp\.async|wgmma)\.commit_group(?:\.sync\.aligned)?", is_collective=True)
def commit_group(block, unit):
    block.async_groups[unit].append([])


@register_instruction(r"(cp\.async|wgmma)\.wait_group(?:\.sync\.aligned)?", is_collective=True)
def wait_for_groups(block, unit, max_pending_count):
    groups = block.async_groups[unit]
    while len(groups) - 1 > int(max_pending_count):
        for access in groups.pop(0):
            if unit == "cp.async":
                block.shared_memory.finish_copy(*access)
