//! The way to an instruction that CubeCL has no op for: an IR op that its C++ back ends print as given.
//!
//! [`native!`] turns a template into a function that `#[cube]` code can call. In a template, `$name` is an
//! argument and `$out` the result. In PTX, `$name[3]` is a register of an array, and `$=name[3]` one that is
//! only written.

use cubecl::ir::interfaces::side_effects::{MemoryEffect, MemoryEffectsOp};
use cubecl::ir::{AddressSpace, Scope, prelude::*};
use cubecl::prelude::{Array, CubePrimitive, NativeExpand, ReadValue, Shared as SharedMemory};
use cubecl_cpp::shared::{CppValue, OpToCPP, ty::TypeExtCPP};
use cubecl_cpp::target::Shared;
use pliron::{builtin::attributes::StringAttr, opts::dce::SideEffects};

/// `text` holds `$3$` for operand 3 and `$out$` for the result. `access` has a letter for the op (`p` if it
/// is pure), then one for each operand: `r` or `w` for memory that is read or written.
#[pliron_op(
    name = "attn.native",
    format,
    attributes = (attn_native_text: StringAttr, attn_native_access: StringAttr),
    verifier = "succ"
)]
pub struct NativeOp;

impl NativeOp {
    fn build(
        scope: &Scope,
        text: String,
        access: String,
        operands: Vec<Value>,
        result: Option<TypeHandle>,
    ) -> Self {
        let ctx = scope.ctx_mut();
        let op =
            Operation::new(ctx, Self::get_concrete_op_info(), Vec::from_iter(result), operands, vec![], 0);
        let op = Self { op };
        op.set_attr_attn_native_text(ctx, text.into());
        op.set_attr_attn_native_access(ctx, access.into());
        op
    }

    fn access(&self, ctx: &Context) -> String {
        self.get_attr_attn_native_access(ctx).expect("set by `build`").as_str().to_owned()
    }
}

#[op_interface_impl]
impl SideEffects for NativeOp {
    fn has_side_effects(&self, ctx: &Context) -> bool {
        !self.access(ctx).starts_with('p')
    }
}

#[op_interface_impl]
impl MemoryEffectsOp for NativeOp {
    // Global memory is named buffer by buffer, so that inputs stay `const __restrict__`.
    fn memory_effects(&self, ctx: &Context) -> Vec<MemoryEffect> {
        let mut effects = Vec::new();
        if self.has_side_effects(ctx) {
            let shared = AddressSpace::Shared;
            effects.extend([MemoryEffect::ReadAllInSpace(shared), MemoryEffect::WriteAllInSpace(shared)]);
        }
        for (access, operand) in self.access(ctx).chars().skip(1).zip(self.op.deref(ctx).operands()) {
            effects.extend(matches!(access, 'r' | 'w').then_some(MemoryEffect::Read(operand)));
            effects.extend((access == 'w').then_some(MemoryEffect::Write(operand)));
        }
        effects
    }
}

#[op_interface_impl]
impl OpToCPP<Shared> for NativeOp {
    fn to_cpp(&self, ctx: &Context) -> String {
        let op = self.op.deref(ctx);
        let declare = |result: Value| format!("{} {}; ", result.get_type(ctx).to_cpp(ctx), result.name(ctx));
        let mut cpp: String = op.results().map(declare).collect();
        let text = self.get_attr_attn_native_text(ctx).expect("set by `build`");
        for (i, piece) in text.as_str().split('$').enumerate() {
            match piece.parse() {
                _ if i % 2 == 0 => cpp += piece,
                Ok(operand) => cpp += op.get_operand(operand).name(ctx).as_ref(),
                Err(_) => cpp += op.get_result(0).name(ctx).as_ref(),
            }
        }
        cpp + "\n"
    }
}

/// Emits C++ above the kernel's signature.
pub fn preamble(scope: &Scope, text: &str) {
    let entry = scope.state().entry_func.get_operation();
    NativeOp::build(scope, text.into(), "-".into(), vec![], None).op.insert_before(scope.ctx(), entry);
}

/// An argument of a template.
pub struct Bound {
    value: Value,
    access: char,
    constraint: char,
}

/// A type that fits a PTX register.
pub trait Register: CubePrimitive {
    const CONSTRAINT: char;
}

/// A type that a template can take.
pub trait Operand {
    type Expand;
    fn bind(expand: Self::Expand, scope: &Scope) -> Bound;
}

macro_rules! registers {
    ($($ty:ty = $constraint:literal),*) => {$(
        impl Register for $ty {
            const CONSTRAINT: char = $constraint;
        }

        impl Operand for $ty {
            type Expand = NativeExpand<$ty>;
            fn bind(expand: Self::Expand, scope: &Scope) -> Bound {
                Bound { value: expand.read_value(scope), access: '-', constraint: $constraint }
            }
        }
    )*};
}
registers!(u32 = 'r', f32 = 'f', u64 = 'l', usize = 'l');

macro_rules! lists {
    ($(impl<T: $bound:ident> $list:ty = $constraint:expr;)*) => {$(
        impl<'a, T: $bound> Operand for &'a $list {
            type Expand = &'a NativeExpand<$list>;
            fn bind(expand: Self::Expand, scope: &Scope) -> Bound {
                Bound { value: expand.__extract_list(scope), access: 'r', constraint: $constraint }
            }
        }

        impl<'a, T: $bound> Operand for &'a mut $list {
            type Expand = &'a mut NativeExpand<$list>;
            fn bind(expand: Self::Expand, scope: &Scope) -> Bound {
                Bound { access: 'w', ..<&$list>::bind(expand, scope) }
            }
        }
    )*};
}
lists! {
    impl<T: Register> Array<T> = T::CONSTRAINT;
    impl<T: CubePrimitive> [T] = 'l';
    impl<T: CubePrimitive> SharedMemory<[T]> = 'l';
}

/// The language of a template, and whether its result depends on its arguments alone.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Ptx,
    PurePtx,
    Cpp,
    PureCpp,
}

/// One `$` of a template, and the text after it.
struct Mention<'a> {
    /// `None` for the result.
    operand: Option<usize>,
    only_written: bool,
    subscript: &'a str,
    rest: &'a str,
}

impl<'a> Mention<'a> {
    fn parse(text: &'a str, names: &[&str]) -> Self {
        let (only_written, text) = text.strip_prefix('=').map_or((false, text), |text| (true, text));
        let (name, text) =
            text.split_at(text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len()));
        let subscript_len = text.find(']').filter(|_| text.starts_with('[')).map_or(0, |end| end + 1);
        let (subscript, rest) = text.split_at(subscript_len);
        let operand = names.iter().position(|known| *known == name);
        assert!(operand.is_some() || name == "out", "a template names `{name}`, which is no argument");
        Self { operand, only_written, subscript, rest }
    }

    fn expression(&self) -> String {
        match (self.operand, self.subscript) {
            (None, _) => "$out$".into(),
            (Some(operand), "") => format!("${operand}$"),
            (Some(operand), subscript) => format!("(*${operand}$){subscript}"),
        }
    }
}

/// Wraps PTX in an `asm` statement, with a numbered operand for each register that it mentions.
fn inline_ptx(head: &str, mentions: &[Mention], operands: &[Bound], result: char, pure: bool) -> String {
    let constrained = |mention: &Mention| {
        let constraint = match mention.operand.map(|operand| &operands[operand]) {
            None => format!("={result}"),
            Some(bound) if mention.only_written => format!("={}", bound.constraint),
            Some(bound) if bound.access == 'w' => format!("+{}", bound.constraint),
            Some(bound) => bound.constraint.into(),
        };
        format!("\"{constraint}\"({})", mention.expression())
    };
    let (mut outputs, mut inputs) = (Vec::new(), Vec::new());
    for register in mentions.iter().map(constrained) {
        let list = if register[1..].starts_with(['=', '+']) { &mut outputs } else { &mut inputs };
        if !list.contains(&register) {
            list.push(register);
        }
    }
    let mut text = head.to_owned();
    for mention in mentions {
        let register = constrained(mention);
        let number =
            outputs.iter().chain(&inputs).position(|known| *known == register).expect("listed above");
        text += &format!("%{number}{}", mention.rest);
    }
    let (volatile, clobber) = if pure { ("", "") } else { (" volatile", " : \"memory\"") };
    format!("asm{volatile}(\"{text}\" : {} : {}{clobber});", outputs.join(", "), inputs.join(", "))
}

/// Adds a template to the kernel, and gives its result.
pub fn emit(
    scope: &Scope,
    kind: Kind,
    template: &str,
    arguments: Vec<(&str, Bound)>,
    result: Option<(TypeHandle, char)>,
) -> Option<Value> {
    let (names, operands): (Vec<_>, Vec<_>) = arguments.into_iter().unzip();
    let mut pieces = template.split('$');
    let head = pieces.next().unwrap_or_default();
    let mentions: Vec<_> = pieces.map(|piece| Mention::parse(piece, &names)).collect();
    let pure = matches!(kind, Kind::PurePtx | Kind::PureCpp);
    let text = match kind {
        Kind::Ptx | Kind::PurePtx => {
            inline_ptx(head, &mentions, &operands, result.map_or('-', |ty| ty.1), pure)
        }
        Kind::Cpp | Kind::PureCpp => {
            mentions.iter().fold(head.to_owned(), |text, at| format!("{text}{}{}", at.expression(), at.rest))
        }
    };
    let access = [if pure { 'p' } else { '-' }].into_iter().chain(operands.iter().map(|bound| bound.access));
    let values = operands.iter().map(|bound| bound.value).collect();
    let op = NativeOp::build(scope, text, access.collect(), values, result.map(|ty| ty.0));
    scope.register(&op);
    result.map(|_| op.op.deref(scope.ctx()).get_result(0))
}

/// `{$name[a], $name[b], ...}`: a PTX vector of an array's registers.
pub fn vector(name: &str, registers: impl IntoIterator<Item = usize>) -> String {
    let registers: Vec<_> = registers.into_iter().map(|register| format!("${name}[{register}]")).collect();
    format!("{{{}}}", registers.join(", "))
}

/// Declares functions as `Kind fn name(arguments; compile-time arguments) -> result { template }`.
macro_rules! native {
    ($(
        $(#[$doc:meta])*
        $vis:vis $kind:ident fn $name:ident $(<$generic:ident>)?
            ($($argument:ident: $ty:ty),* $(; $($constant:ident: $constant_ty:ty),*)?) $(-> $result:ty)?
            $template:block
    )*) => {$(
        $(#[$doc])*
        #[allow(unused, clippy::too_many_arguments)]
        $vis fn $name $(<$generic: CubePrimitive>)? ($($argument: $ty,)* $($($constant: $constant_ty),*)?) $(-> $result)? {
            cubecl::unexpanded!()
        }

        $vis mod $name {
            use super::*;
            #[allow(unused_imports)]
            use $crate::chip::native::{Kind, Operand, Register, emit};

            #[allow(unused_braces, clippy::too_many_arguments)]
            pub fn expand $(<$generic: CubePrimitive>)? (
                scope: &Scope,
                $($argument: <$ty as Operand>::Expand,)*
                $($($constant: $constant_ty),*)?
            ) $(-> NativeExpand<$result>)? {
                let arguments = vec![$((stringify!($argument), <$ty as Operand>::bind($argument, scope))),*];
                let result = None $(.or(Some((<$result>::__expand_as_type(scope), <$result as Register>::CONSTRAINT))))?;
                let _value = emit(scope, Kind::$kind, &$template, arguments, result);
                $(NativeExpand::<$result>::from(_value.expect("a result was asked for")))?
            }
        }
    )*};
}
pub(crate) use native;
