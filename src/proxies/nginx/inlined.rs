//! Finds the copies that an x86-64 compiler has inlined of three small functions, which start a request or
//! end a stretch of its work. NGINX still exports each, so a probe there attaches but is seldom or never
//! reached. Each copy becomes a site, an instruction to probe.

use crate::profiles::Probe;
use crate::proxies::site::{Operand, Site};
use crate::proxies::site_at;
use crate::target::functions::{Function, copies_of, instructions};
use crate::target::references::calls_of;
use crate::target::{Binary, ElfAddress};
use anyhow::Result;
use iced_x86::{Code, Instruction, OpKind};
use std::rc::Rc;

const PROCESS: &str = "ngx_http_process_request";
const RUN_POSTED: &str = "ngx_http_run_posted_requests";
const CLOSE: &str = "ngx_http_close_connection";
/// The most instructions from a copy's test of the `destroyed` bit to its read of the posted requests. Twice
/// as many are searched before the call that ends a copy of the other two functions.
/// Chosen by judgement: fewer would miss copies that are spread out, and more could match other code.
const MAX_DISTANCE: usize = 6;

/// What the exported `ngx_http_run_posted_requests` shows of this build.
struct Pattern {
    /// The instruction that tests a connection's `destroyed` bit.
    test: Instruction,
    /// The offset of a request's list of posted requests.
    posted_offset: u64,
}

impl Pattern {
    fn of(binary: &Binary) -> Option<Pattern> {
        let code: Vec<_> = instructions(binary, exported(binary, RUN_POSTED)?).collect();
        let test = *code.iter().find(|found| found.code() == Code::Test_rm8_imm8)?;
        let unlink = code
            .iter()
            .find(|found| found.code() == Code::Mov_rm64_r64 && found.op0_kind() == OpKind::Memory)?;
        Some(Pattern { test, posted_offset: unlink.memory_displacement64() })
    }

    fn uses_bit(&self, instruction: &Instruction, code: Code) -> bool {
        instruction.code() == code
            && instruction.memory_displacement64() == self.test.memory_displacement64()
            && instruction.immediate8() == self.test.immediate8()
    }

    /// Whether some path from the instruction at `index` reads the list of posted requests within `steps`.
    fn reaches_list(&self, code: &[Instruction], index: usize, steps: usize) -> bool {
        let Some(instruction) = code.get(index).filter(|_| steps > 0) else { return false };
        let target = code.binary_search_by_key(&instruction.near_branch_target(), Instruction::ip);
        instruction.memory_displacement64() == self.posted_offset
            || target.is_ok_and(|target| self.reaches_list(code, target, steps - 1))
            || !instruction.is_jmp_short_or_near() && self.reaches_list(code, index + 1, steps - 1)
    }
}

fn exported(binary: &Binary, name: &str) -> Option<Function<'static>> {
    Function::at(binary, *copies_of(binary, &[name.into()]).first_key_value()?.0)
}

/// Finds the copies of `ngx_http_run_posted_requests`. Each tests the `destroyed` bit, branches, and then
/// reads the list of posted requests. The site is the branch.
fn posted_loops(binary: &Rc<Binary>, pattern: &Pattern, probe: &Probe) -> Result<Vec<Site>> {
    let original = exported(binary, RUN_POSTED).map(|function| function.address);
    let offset_bytes = (pattern.posted_offset as u32).to_le_bytes();
    let may_have_copy = |function: &Function| {
        let code = binary.read(function.address, function.size).unwrap_or_default();
        Some(function.address) != original && memchr::memmem::find(code, &offset_bytes).is_some()
    };
    let mut sites = Vec::new();
    for function in Function::all(binary).filter(may_have_copy) {
        let code: Vec<_> = instructions(binary, function).collect();
        for (index, pair) in code.windows(2).enumerate() {
            if pattern.uses_bit(&pair[0], Code::Test_rm8_imm8)
                && pair[1].is_jcc_short_or_near()
                && pattern.reaches_list(&code, index + 1, MAX_DISTANCE)
            {
                let operands = Operand::word(pair[0].memory_base(), None).map(|connection| vec![connection]);
                sites
                    .push(Site { operands, ..site_at(binary, probe, RUN_POSTED, ElfAddress(pair[1].ip()))? });
            }
        }
    }
    Ok(sites)
}

/// The sites at the calls of `callee` that end a copy of the function `name`, and pass on its argument.
/// `is_copy` is given the instructions before a call, nearest first.
fn last_calls(
    binary: &Rc<Binary>,
    probe: &Probe,
    name: &str,
    callee: &str,
    is_copy: impl Fn(&[Instruction]) -> bool,
) -> Result<Vec<Site>> {
    let original = exported(binary, name).map(|function| function.address);
    let mut sites = Vec::new();
    for (caller, call) in calls_of(binary, &[callee.into()]) {
        let code =
            Vec::from_iter(instructions(binary, caller).take_while(|found| found.ip() < call.address.0));
        if Some(caller.address) != original
            && is_copy(&Vec::from_iter(code.into_iter().rev().take(2 * MAX_DISTANCE)))
        {
            sites.push(site_at(binary, probe, name, call.address)?);
        }
    }
    Ok(sites)
}

/// Whether the code gives a connection's two events their handlers, as starting a request does.
fn sets_handlers(code: &[Instruction]) -> bool {
    /// The offset of `handler` in `ngx_event_t`.
    const HANDLER_OFFSET: u64 = 16;
    let sets_one = |found: &&Instruction| {
        found.op0_kind() == OpKind::Memory && found.memory_displacement64() == HANDLER_OFFSET
    };
    code.iter().filter(sets_one).count() == 2
}

/// The sites in the inlined copies of the functions whose entries the probe names.
pub fn sites(binary: &Rc<Binary>, probe: &Probe) -> Result<Vec<Site>> {
    let is_at_entries = probe.at_call.is_none() && !probe.after_callbacks && probe.in_callers.is_none();
    let mut sites = Vec::new();
    for name in probe
        .symbols
        .iter()
        .filter(|name| is_at_entries && [PROCESS, RUN_POSTED, CLOSE].contains(&name.as_str()))
    {
        let Some(pattern) = Pattern::of(binary) else { break };
        let sets_bit =
            |code: &[Instruction]| code.iter().any(|found| pattern.uses_bit(found, Code::Or_rm8_imm8));
        sites.extend(match name.as_str() {
            PROCESS => last_calls(binary, probe, PROCESS, "ngx_http_handler", sets_handlers),
            CLOSE => last_calls(binary, probe, CLOSE, "ngx_close_connection", sets_bit),
            _ => posted_loops(binary, &pattern, probe),
        }?);
    }
    Ok(sites)
}
