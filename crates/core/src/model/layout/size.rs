//! The size that an allocation or a queue is given.

use crate::resources::Resources;
use crate::units::{bytes, listing, milli};

/// Capacity as an amount. CPU and memory that are left out come in proportion.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Size {
    pub gpu: Option<u64>,
    pub cpu: Option<u64>,
    pub memory: Option<u64>,
    pub model: Option<String>,
}

impl Size {
    /// Returns by how much the stated amounts exceed `held`.
    pub fn beyond(&self, held: Resources) -> Resources {
        let [gpu, cpu, memory] = [self.gpu, self.cpu, self.memory].map(Option::unwrap_or_default);
        Resources { gpu, cpu, memory } - held
    }

    pub fn shortfall(&self, held: Resources) -> Option<Size> {
        let Resources { gpu, cpu, memory } = self.beyond(held);
        let [gpu, cpu, memory] = [gpu, cpu, memory].map(|missing| (missing > 0).then_some(missing));
        gpu.or(cpu).or(memory).map(|_| Size { gpu, cpu, memory, model: self.model.clone() })
    }

    pub fn amounts(&self) -> Resources {
        self.beyond(Resources::default())
    }

    /// Returns this size with `more` added to its stated amounts, and `less` taken from them.
    pub fn changed_by(self, more: Resources, less: Resources) -> Size {
        let change =
            |stated: Option<u64>, more: u64, less| stated.map(|it| it.saturating_add(more).saturating_sub(less));
        Size {
            gpu: change(self.gpu, more.gpu, less.gpu),
            cpu: change(self.cpu, more.cpu, less.cpu),
            memory: change(self.memory, more.memory, less.memory),
            model: self.model,
        }
    }
}

impl std::fmt::Display for Size {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let model = self.model.as_ref().map(|model| format!(" of model {model}")).unwrap_or_default();
        let gpus = self.gpu.map(|gpu| milli(gpu, "GPU") + &model);
        let memory = self.memory.map(|memory| format!("{} of memory", bytes(memory)));
        f.write_str(&listing([gpus, self.cpu.map(|cpu| milli(cpu, "CPU")), memory].into_iter().flatten(), "and"))
    }
}
