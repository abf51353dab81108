"""The ops page and the porting page agree with the package."""

import ast
import inspect
import operator
import re
from pathlib import Path

import pytest

import lampjax as lj

DOCS = Path(__file__).parents[2] / "docs"
OPS, PORTING = ((DOCS / name).read_text(encoding="utf-8") for name in ("ops.md", "porting.md"))
ROOTS = {"lj": lj, "x": lj.Variable, "params": lj.Registry}

MEMBERS = {
    "lamp": """
        * + - / argmax assign atan backprop binaryCrossEntropyWithLogitsLoss bmm cast cat colSum cos
        crossEntropy detached dropout euclideanDistance exp expandAs flatten flattenLastDimensions
        gelu id indexAdd indexSelect l1Loss leakyRelu log log1p logSoftMax makeBooleanMask maskFill
        maskSelect mean mm mseLoss needsGrad nllLoss normalize oneHot op options partialDerivative
        pow relu repeatInterleave reshape rowSum scatterAdd select shape sigmoid sin sizes
        squaredFrobenius sum swish1 t tan tanh toLongMat toMat toString transpose value variance
        view wengert withGrad zeroGrad zipBackward
    """,
    "Analytics Zoo": """
        * + - / expand getInputShape getOutputShape getWeight indexSelect initMethod initWeight
        inputShape kerasParameter name replicate setWeight slice squeeze trainable
    """,
    "DyNet": """
        abs affineTransform average averageCols binaryLogLoss blockDropout cdiv cmult colwiseAdd
        concatenate concatenateCols concatenateToBatch constLookup constParameter constant
        contract3d1d contract3d1d1d conv2d cube dotProduct dropout dropoutBatch dropoutDim elu erf
        exp exprDivide exprMinus exprPlus exprTimes filter1DNarrow flipGradient foldRows hinge
        hingeDim hingeDimBatch huberDistance input inverse kMaxPooling kmhNgram l1Distance l2Norm
        layerNorm lgamma log logSoftmax logSumExp logdet logistic lookup max meanDim meanElems min
        momentBatches momentDim momentElems noBackProp noise ones pairwiseRankLoss parameter pick
        pickBatchElem pickBatchElems pickNegLogSoftmax pickrange poissonLoss pow randomBernoulli
        randomGumbel randomNormal randomUniform rectify reshape selectCols selectRows selu softmax
        softsign sparsemax sparsemaxLoss sqrt square squaredDistance squaredNorm stdBatches stdDim
        stdElems stridedSelect sum sumBatches sumCols sumDim sumElems sumRows tanh traceOfProduct
        transpose weightNorm zeroes zeros
    """,
    "golem": """
        ElementType Value backward backwardCount backwardFn grads hasGradient opBinary opBinaryRight
        opUnary requireGrad resetGrads runtimeShape shape staticShape this usedCount value
    """,
    "agate": """
        F One Zero apply concatenate const convertAxesToTensor identityMatrix load loadBytes
        loadMappedRowMajorTensor loadMappedTensor map2 matrix of one save scalar stack unchunk
        vector zero
    """,
}


@pytest.mark.parametrize("library", MEMBERS)
def test_the_porting_page_has_every_member(library):
    section = PORTING.split(f"\n## {library}\n")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \| .*`.*\|$", section, re.MULTILINE)
    assert set(re.findall("`(.+?)`", " ".join(cells))) == set(MEMBERS[library].split())


def resolved(node):
    """What `lj.a.b`, `x.a` or `params.a` stands for; None for any other expression."""
    if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", text := ast.unparse(node)):
        root, _, path = text.partition(".")
        if root in ROOTS and not path.startswith("T."):
            return operator.attrgetter(path)(ROOTS[root])
    return None


@pytest.mark.parametrize("page", [OPS, PORTING], ids=["ops", "porting"])
def test_every_spelling_exists_and_takes_its_arguments(page):
    spellings = [s for s in re.findall(r"`([^`\n]+)`", page) if re.search(r"\b(lj|x|params)\.", s)]
    assert len(spellings) > 5
    for spelling in spellings:
        for node in ast.walk(ast.parse(spelling)):
            resolved(node)
            if isinstance(node, ast.Call) and (f := resolved(node.func)):
                own = [] if ast.unparse(node.func).startswith("lj.") else ["self"]
                keywords = {keyword.arg: None for keyword in node.keywords}
                inspect.signature(f).bind(*own, *node.args, **keywords)
