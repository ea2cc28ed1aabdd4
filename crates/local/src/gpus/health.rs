//! What NVML says of a GPU's health: the state that it is in, and its events.

use allot_executor::xid::Xid;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::{NvmlError, nvml_try};
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::{Device, EventSet, Nvml};

use super::{Card, Gpus};

const RECOVERY_ACTION: FieldId = FieldId(230);
/// A program that faults in a loop must not keep the server reading events.
const EVENTS_AT_ONCE: usize = 256;
const DOUBLE_BIT_ERROR: Xid = Xid(48);

/// Why no job should start on a GPU.
pub struct Trouble {
    pub cause: String,
    /// Whether a job that runs there is spoiled too. A GPU that only we cannot reach may serve its job as well as ever.
    pub harms_jobs: bool,
}

/// Returns whether rows of memory wait to be remapped, and whether a remapping has failed.
#[allow(unsafe_code)]
fn remapped_rows(gpu: &Device) -> Option<[bool; 2]> {
    let function = gpu.nvml().lib().nvmlDeviceGetRemappedRows.as_ref().ok()?;
    let [mut correctable, mut uncorrectable, mut is_pending, mut has_failed] = [0; 4];
    // SAFETY: the handle is NVML's own, and the function writes these four numbers.
    let code =
        unsafe { function(gpu.handle(), &mut correctable, &mut uncorrectable, &mut is_pending, &mut has_failed) };
    nvml_try(code).ok().map(|()| [is_pending != 0, has_failed != 0])
}

fn needs_recovery(gpu: &Device) -> bool {
    let sample = gpu.field_values_for(&[RECOVERY_ACTION]).ok().and_then(|mut samples| samples.pop()?.ok()?.value.ok());
    matches!(sample, Some(SampleValue::U32(1..) | SampleValue::U64(1..)))
}

pub fn trouble(nvml: &Nvml, card: &Card) -> Option<Trouble> {
    use NvmlError::{GpuLost, InsufficientPower, IrqIssue, ResetRequired, Unknown};
    let harmless = |cause: &str| Some(Trouble { cause: cause.to_owned(), harms_jobs: false });
    let unreachable = |error: NvmlError| {
        let harms_jobs = matches!(error, GpuLost | ResetRequired | InsufficientPower | IrqIssue);
        Some(Trouble { cause: format!("NVML cannot reach it: {error}"), harms_jobs })
    };
    let gpu = match nvml.device_by_index(card.index) {
        Ok(gpu) => gpu,
        Err(error) => return unreachable(error),
    };
    let answers = [gpu.running_compute_processes_count().err(), gpu.memory_info().err(), gpu.utilization_rates().err()];
    let is_telling =
        |error: &NvmlError| matches!(error, GpuLost | ResetRequired | InsufficientPower | IrqIssue | Unknown);
    if let Some(error) = answers.into_iter().flatten().find(is_telling) {
        return unreachable(error);
    }
    let is_in_mig_mode = gpu.mig_mode().is_ok_and(|mode| mode.current == 1);
    if card.instance.is_some() && card.handle(nvml).and_then(|instance| instance.uuid()).ok() != card.uuid {
        return harmless("that MIG instance has gone; a restart of the server finds the present ones");
    } else if is_in_mig_mode && card.instance.is_none() && !card.is_divided {
        return harmless("it is in MIG mode, and had no instance when the server started");
    }
    let cause = match remapped_rows(&gpu) {
        Some([_, true]) => "a row of its memory could not be remapped, so it needs replacing",
        Some([true, _]) => "a row of its memory waits to be remapped, which takes a reset",
        _ if gpu.are_pages_pending_retired().unwrap_or(false) => {
            "pages of its memory wait to be retired, which takes a reset"
        }
        _ if gpu.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile).is_ok_and(|errors| errors > 0) => {
            "it has had uncorrectable memory errors since its last reset"
        }
        _ if needs_recovery(&gpu) => "its driver asks for a reset or a reboot",
        _ => return None,
    };
    Some(Trouble { cause: cause.to_owned(), harms_jobs: true })
}

/// A subscription to the events of each GPU, by its index. Each has a set of its own, since an error frees the set.
pub struct Events(Vec<(u32, EventSet<'static>)>);

impl Gpus {
    pub fn trouble(&self, card: &Card) -> Option<Trouble> {
        trouble(self.nvml, card)
    }

    pub fn subscribe(&self) -> Events {
        let subscribe = |(gpu, card): (u16, &Card)| {
            let device = self.handle(gpu).ok().filter(|_| card.instance.is_none())?;
            let ecc = device.supported_event_types().unwrap_or(EventTypes::empty()) & EventTypes::DOUBLE_BIT_ECC_ERROR;
            let set = device.register_events(EventTypes::CRITICAL_XID_ERROR | ecc, self.nvml.create_event_set().ok()?);
            Some((card.index, set.ok()?))
        };
        Events(self.cards().filter_map(subscribe).collect())
    }
}

impl Events {
    /// Returns the errors since the last call, each with the index of its GPU.
    pub fn take(&self) -> Vec<(u32, Xid)> {
        let events = self
            .0
            .iter()
            .flat_map(|(index, set)| std::iter::from_fn(|| Some((*index, set.wait(0).ok()?))).take(EVENTS_AT_ONCE));
        let errors = events.filter_map(|(index, event)| {
            let index = event.device.index().unwrap_or(index);
            match event.event_data {
                Some(XidError::Value(code)) => Some((index, Xid(code))),
                _ => event.event_type.contains(EventTypes::DOUBLE_BIT_ECC_ERROR).then_some((index, DOUBLE_BIT_ERROR)),
            }
        });
        errors.collect()
    }
}
