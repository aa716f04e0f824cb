//! Runs WGSL functions on loom's atomics and cells. It knows as much of the language as the ring uses:
//! `u32`s, and one struct in storage.

use std::{cell::RefCell, collections::HashMap, sync::atomic::Ordering::Relaxed};

use naga::{
    AtomicFunction, BinaryOperator, Block, Expression, Function, Handle, Literal, Module,
    Statement, TypeInner,
};

use crate::base::sync::{AtomicU32, UnsafeCell};

/// A word of the buffer. loom fails a race on one that is not atomic.
enum Word {
    Atomic(AtomicU32),
    Plain(UnsafeCell<u32>),
}

pub(super) struct Shader<'a> {
    module: &'a Module,
    /// Each member of the struct, as an array.
    members: Vec<(&'a str, Vec<Word>)>,
}

#[derive(Clone, Copy)]
enum Value {
    Number(u32),
    Buffer,
    /// A member, and an index in it.
    Pointer(usize, usize),
}

impl Value {
    fn number(self) -> u32 {
        let Self::Number(number) = self else { panic!("a pointer is no number") };
        number
    }
}

struct Frame<'a> {
    function: &'a Function,
    arguments: Vec<Value>,
    values: RefCell<HashMap<Handle<Expression>, Value>>,
}

impl<'a> Shader<'a> {
    /// The module's first variable, all zero.
    pub(super) fn new(module: &'a Module) -> Self {
        let inner = |ty| &module.types[ty].inner;
        let (_, buffer) = module.global_variables.iter().next().expect("there is a buffer");
        let TypeInner::Struct { members, .. } = inner(buffer.ty) else { panic!("it is a struct") };
        let words = |member: &'a naga::StructMember| {
            let (element, len) = match *inner(member.ty) {
                TypeInner::Array { base, size: naga::ArraySize::Constant(len), .. } => {
                    (base, len.get())
                }
                _ => (member.ty, 1),
            };
            let word = |_| match inner(element) {
                TypeInner::Atomic(_) => Word::Atomic(AtomicU32::new(0)),
                _ => Word::Plain(UnsafeCell::new(0)),
            };
            (member.name.as_deref().expect("it has a name"), (0..len).map(word).collect())
        };
        Self { module, members: members.iter().map(words).collect() }
    }

    pub(super) fn get(&self, member: &str) -> u32 {
        let member = self.members.iter().position(|(name, _)| *name == member);
        self.load(Value::Pointer(member.expect("there is such a member"), 0))
    }

    /// Runs a function or an entry point.
    pub(super) fn call(&self, name: &str, arguments: &[u32]) -> Option<u32> {
        let entry_points = self.module.entry_points.iter().map(|entry| &entry.function);
        let mut functions =
            self.module.functions.iter().map(|(_, function)| function).chain(entry_points);
        let function = functions
            .find(|function| function.name.as_deref() == Some(name))
            .expect("it is declared");
        let arguments = arguments.iter().copied().map(Value::Number).collect();
        let frame = Frame { function, arguments, values: RefCell::default() };
        self.run(&frame, &function.body).flatten()
    }

    /// `Some` once the function has returned.
    fn run(&self, frame: &Frame<'_>, block: &Block) -> Option<Option<u32>> {
        let value = |handle| self.value(frame, handle);
        let remember = |handle, value| frame.values.borrow_mut().insert(handle, value);
        block.iter().find_map(|statement| {
            match *statement {
                Statement::Emit(ref range) => {
                    for expression in range.clone() {
                        remember(expression, value(expression));
                    }
                }
                Statement::If { condition, ref accept, ref reject } => {
                    return self
                        .run(frame, if value(condition).number() != 0 { accept } else { reject });
                }
                Statement::Return { value: result } => {
                    return Some(result.map(|expression| value(expression).number()));
                }
                Statement::Store { pointer, value: new } => {
                    self.store(value(pointer), value(new).number())
                }
                Statement::Atomic { pointer, ref fun, value: operand, result } => {
                    let Word::Atomic(word) = self.word(value(pointer)) else {
                        panic!("it is atomic")
                    };
                    let operand = value(operand).number();
                    let old = match fun {
                        AtomicFunction::Add => word.fetch_add(operand, Relaxed),
                        AtomicFunction::Subtract => word.fetch_sub(operand, Relaxed),
                        AtomicFunction::Exchange { compare: None } => word.swap(operand, Relaxed),
                        other => unimplemented!("{other:?}"),
                    };
                    result.map(|result| remember(result, Value::Number(old)));
                }
                ref other => unimplemented!("{other:?}"),
            }
            None
        })
    }

    fn value(&self, frame: &Frame<'_>, handle: Handle<Expression>) -> Value {
        let known = frame.values.borrow().get(&handle).copied();
        known.unwrap_or_else(|| self.evaluate(frame, &frame.function.expressions[handle]))
    }

    fn evaluate(&self, frame: &Frame<'_>, expression: &Expression) -> Value {
        let value = |handle| self.value(frame, handle);
        let part = |base, index: u32| match value(base) {
            Value::Buffer => Value::Pointer(index as usize, 0),
            Value::Pointer(member, _) => Value::Pointer(member, index as usize),
            Value::Number(_) => panic!("a number has no parts"),
        };
        match *expression {
            Expression::Literal(Literal::U32(number)) => Value::Number(number),
            Expression::Constant(constant) => self.evaluate(
                frame,
                &self.module.global_expressions[self.module.constants[constant].init],
            ),
            Expression::FunctionArgument(index) => frame.arguments[index as usize],
            Expression::GlobalVariable(_) => Value::Buffer,
            Expression::AccessIndex { base, index } => part(base, index),
            Expression::Access { base, index } => part(base, value(index).number()),
            Expression::Load { pointer } => Value::Number(self.load(value(pointer))),
            Expression::Binary { op, left, right } => {
                let (left, right) = (value(left).number(), value(right).number());
                Value::Number(match op {
                    BinaryOperator::Add => left.wrapping_add(right),
                    BinaryOperator::Subtract => left.wrapping_sub(right),
                    BinaryOperator::Modulo => left % right,
                    BinaryOperator::Less => (left < right).into(),
                    BinaryOperator::Equal => (left == right).into(),
                    other => unimplemented!("{other:?}"),
                })
            }
            ref other => unimplemented!("{other:?}"),
        }
    }

    fn word(&self, pointer: Value) -> &Word {
        let Value::Pointer(member, index) = pointer else { panic!("it points to a word") };
        &self.members[member].1[index]
    }

    #[allow(unsafe_code)]
    fn load(&self, pointer: Value) -> u32 {
        match self.word(pointer) {
            Word::Atomic(word) => word.load(Relaxed),
            // SAFETY: loom checks the access.
            Word::Plain(word) => word.with(|word| unsafe { *word }),
        }
    }

    #[allow(unsafe_code)]
    fn store(&self, pointer: Value, number: u32) {
        match self.word(pointer) {
            Word::Atomic(word) => word.store(number, Relaxed),
            // SAFETY: loom checks the access.
            Word::Plain(word) => word.with_mut(|word| unsafe { *word = number }),
        }
    }
}
