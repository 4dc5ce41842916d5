from pipelines.analysis import analyze_study
from pipelines.study.reader import read_study


def analyze_files(paths, request):
    return analyze_study(read_study(paths, request.settings, request.default_issuer), request)
